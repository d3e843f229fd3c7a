"""Gives a dynamic cache's keys and values fixed addresses and shapes, as a CUDA graph needs, and hands them back."""

from typing import Any

import torch
from torch import Tensor

# Room is made for at most this many more tokens and bytes at a time, unless an eighth of the cache is more.
MOST_TOKENS, MOST_BYTES = 512, 512 * 2**20
# cuDNN builds a plan for each number of slots, so few numbers should occur.
MULTIPLE = 64


class _Slots:
    """The columns of all the layers that have one window. A full sliding window overwrites its oldest column."""

    def __init__(self, keys: Tensor, window: int | None, wanted: int, length: int, mask: Tensor | None) -> None:
        rows, _, self.kept, _ = keys.shape
        self.count = min(wanted, window or wanted)
        self.wraps = self.count == window
        # Where the current token goes, and how many tokens came before it.
        self.index = torch.full((1,), self.kept, device=keys.device)
        self.length = torch.full((), length, device=keys.device)
        self.mask = keys.new_full((rows, 1, 1, self.count), -torch.inf)
        filled = self.mask[:, 0, 0, : self.kept].zero_()
        if mask is not None:
            filled.masked_fill_(mask[:, length - self.kept : length] == 0, -torch.inf)


class _Layer:
    """Takes the place of one of transformers' dynamic layers."""

    is_compileable = False

    def __init__(self, dynamic: Any, slots: _Slots) -> None:
        self.dynamic, self.slots, self.is_sliding = dynamic, slots, dynamic.is_sliding
        room = (0, 0, 0, slots.count - slots.kept)
        self.keys, self.values = (torch.nn.functional.pad(states, room) for states in (dynamic.keys, dynamic.values))
        dynamic.keys = dynamic.values = None

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self.slots.index, keys.to(self.keys.dtype))
        self.values.index_copy_(2, self.slots.index, values.to(self.values.dtype))
        return self.keys, self.values

    def get_seq_length(self) -> Tensor:
        # A Python number would be frozen into the graph.
        return self.slots.length

    def restored(self, steps: int) -> Any:
        layer, end, count = self.dynamic, self.slots.kept + steps, self.slots.count
        start = max(end - count + 1, 0) if self.slots.wraps else 0
        columns = slice(start, end) if end <= count else torch.arange(start, end, device=self.keys.device) % count
        layer.keys, layer.values = self.keys[:, :, columns], self.values[:, :, columns]
        if self.is_sliding:
            layer.cumulative_length += steps
        return layer


class PreallocatedCache:
    """Edits a `DynamicCache` in place. Linear attention already updates its states in place, and is left alone."""

    def __init__(self, cache: Any, layer_types: list[str]) -> None:
        self._cache, self._layer_types = cache, layer_types
        self._slots: dict[str, _Slots] = {}
        self.steps = 0

    def allocate(self, attention_mask: Tensor | None, tokens_left: int) -> None:
        """Make room for some more tokens. It grows in steps, since most answers are far shorter than their limit."""
        self.restore()
        layers = {index: layer for index, layer in enumerate(self._cache.layers) if hasattr(layer, "keys")}
        length = next(iter(layers.values())).get_seq_length()
        per_token = sum(layer.keys[:, :, 0].nbytes + layer.values[:, :, 0].nbytes for layer in layers.values())
        room = max(min(MOST_TOKENS, MOST_BYTES // per_token), length // 8, MULTIPLE // 2)
        wanted = -(-(length + min(room, tokens_left)) // MULTIPLE) * MULTIPLE
        for index, layer in layers.items():
            if (kind := self._layer_types[index]) not in self._slots:
                window = layer.sliding_window if layer.is_sliding else None
                self._slots[kind] = _Slots(layer.keys, window, wanted, length, attention_mask)
            self._cache.layers[index] = _Layer(layer, self._slots[kind])

    def restore(self) -> None:
        """Put the dynamic layers back, with the tokens of the steps taken since `allocate`."""
        for index, layer in enumerate(self._cache.layers):
            if isinstance(layer, _Layer):
                self._cache.layers[index] = layer.restored(self.steps)
        self._slots, self.steps = {}, 0

    def has_room(self) -> bool:
        fits = [slots.wraps or slots.kept + self.steps < slots.count for slots in self._slots.values()]
        return bool(fits) and all(fits)

    def begin_step(self) -> Any:
        """Unmask the current token, and return the masks as the model takes them. This is part of the graph."""
        for slots in self._slots.values():
            slots.mask.index_fill_(3, slots.index, 0)
        masks = {kind: self._slots[kind].mask if kind in self._slots else None for kind in self._layer_types}
        return masks if len(masks) > 1 else masks[self._layer_types[0]]

    def end_step(self) -> None:
        """This is part of the graph too. The host counts the steps separately, in ``steps``."""
        for slots in self._slots.values():
            slots.index.add_(1).remainder_(slots.count)
            slots.length.add_(1)

    def recurrent_states(self) -> list[Tensor]:
        """The tensors that a step overwrites, and that `restore` therefore cannot take back."""
        states = []
        for layer in self._cache.layers:
            if hasattr(layer, "conv_states"):
                states += [*layer.conv_states.values(), *layer.recurrent_states.values()]
                states.append(getattr(layer, "cumulative_length_linear", None))
        return [state for state in states if state is not None]
