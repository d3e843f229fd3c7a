"""Replays the decode step of one `generate` call as a CUDA graph.

The graph lasts for that call alone, so it cannot go stale when the weights, the adapters or the batch size change.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from rope_patch._forward import context
from rope_patch._generation import cuda_graph, eligibility, graph_layers
from rope_patch._generation.preallocated_cache import PreallocatedCache
from rope_patch._reporting import optimisations

NAME = "graph_decoding"
# A capture takes as long as a few eager steps, so calls that allow fewer new tokens than this stay eager.
FEWEST_NEW_TOKENS = 16

# Why a model's step could not be captured, so that it is not tried in every call.
failures: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()


class GraphDecoder:
    """Is called in place of the model in transformers' sampling loop. After a failure, it simply calls the model."""

    def __init__(self, model: Any, cache: Any, new_tokens: int) -> None:
        self._model, self._device, self._modules = model, model.device, eligibility.modules_of(model)
        self._cache = PreallocatedCache(cache, eligibility.layer_types(model, cache))
        self._adapted = next((module for module in self._modules if hasattr(type(module), "merged")), None)
        self._steps_allowed, self._steps, self._replays = new_tokens - 1, 0, 0
        self._inputs: dict[str, Any] = {}
        self._replay: Callable[[], Any] | None = None
        self._warm_for: object = None
        self._failure: str | None = None
        self._has_used_graph_streams = False

    def __call__(self, **inputs: Any) -> Any:
        output = None if self._failure else self._step(inputs)
        if self._failure:
            # If the call itself is at fault, this raises the usual error, and no failure is recorded.
            output = self._model(**inputs)
            optimisations.record_off(NAME, self._failure)
            return output
        self._steps += 1
        self._cache.steps += 1
        return output

    def close(self) -> None:
        self._drop_graph()
        self._cache.restore()
        if self._has_used_graph_streams:
            cuda_graph.release_memory()
        if self._replays:
            optimisations.record_saving(NAME, given=self._steps, computed=self._steps - self._replays)

    def _step(self, inputs: dict[str, Any]) -> Any:
        if inputs.get("position_ids") is None:
            return self._give_up(RuntimeError("the model drops the position ids that generate gives it"))
        if not self._cache.has_room():
            self._drop_graph()
            try:
                self._cache.allocate(inputs.get("attention_mask"), self._steps_allowed - self._steps)
            except torch.OutOfMemoryError as error:
                return self._give_up(error)
        # Only these change what a step computes. The loop's mask just gains ones, so the cache keeps its own.
        changing = ("input_ids", "position_ids")
        self._inputs = self._inputs or {**inputs, **{name: inputs[name].clone() for name in changing}}
        for name in changing:
            self._inputs[name].copy_(inputs[name])
        if self._warm_for != self._model_state():
            self._drop_graph()
        if self._replay is None:
            if self._steps == 0:
                return self._try(self._forward)
            with cuda_graph.exclusive() as is_alone:
                if is_alone and self._warm_for is None:
                    return self._try(self._warm_up)
                if is_alone:
                    self._capture()
            if self._failure:
                return None
        if self._replay is None:
            optimisations.record_off(NAME, "another thread was generating, so some steps ran eagerly.")
            return self._forward()
        self._replays += 1
        return self._replay()

    def _forward(self) -> Any:
        with context.updated(decoding=True):
            output = self._model(**{**self._inputs, "attention_mask": self._cache.begin_step()})
        self._cache.end_step()
        return output

    def _try(self, step: Callable[[], Any]) -> Any:
        """Run a step that may fail, and in that case restore the recurrent states that it has overwritten."""
        states, saved = self._cache.recurrent_states(), []
        try:
            saved = [state.clone() for state in states]
            return step()
        except Exception as error:
            for state, before in zip(states, saved, strict=False):
                state.copy_(before)
            return self._give_up(error)

    def _warm_up(self) -> Any:
        """A real step, in which libraries compile kernels and allocate workspaces, as they cannot during a capture."""
        self._warm_for, self._has_used_graph_streams = self._model_state(), True
        with cuda_graph.on_capture_stream(self._device), graph_layers.substituted(self._modules):
            return self._forward()

    def _capture(self) -> None:
        try:
            with graph_layers.substituted(self._modules):
                self._replay = cuda_graph.capture(self._forward, self._device, eligibility.has_dropout(self._modules))
        except Exception as error:
            self._give_up(error)
            if not isinstance(error, torch.OutOfMemoryError):
                failures[self._model] = str(self._failure)

    def _model_state(self) -> object:
        """Changes if a logits processor or a streamer moves the model or switches its adapters between two steps."""
        layer, address = self._adapted, next(self._model.parameters()).data_ptr()
        if layer is None:
            return address
        return address, layer.disable_adapters, layer.merged, tuple(layer.active_adapters)

    def _drop_graph(self) -> None:
        self._replay = self._warm_for = None

    def _give_up(self, error: BaseException) -> None:
        self._drop_graph()
        self._cache.restore()
        if isinstance(error, torch.OutOfMemoryError):
            self._failure = "there was too little free memory for the preallocated cache and the graph."
        else:
            cause = str(error.__context__ or error).strip().partition("\n")[0]
            self._failure = f"the decode step could not be captured ({cause})."
