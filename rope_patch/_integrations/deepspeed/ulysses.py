"""Hooks into Ulysses once it has been registered with transformers. Until then, no model call is touched."""

import functools
import inspect
import sys
import weakref
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rope_patch._batch.arguments import Arguments, tokens_of
from rope_patch._forward import sequence_parallel
from rope_patch._forward.backends.ulysses import WholeRowMask
from rope_patch._integrations.deepspeed import dataloader
from rope_patch._models import adapters, backbones, third_party
from rope_patch._patching import Function, Ledger, UpstreamChanged, origin, require
from rope_patch._patching.engine import engine
from rope_patch._patching.ledger import Site, beneath_ours
from rope_patch._patching.views import View, shallow_copy

MODULE = "deepspeed.runtime.sequence_parallel.ulysses_sp"
_ALL_MODELS = "transformers.modeling_utils"


def install(module: ModuleType, ledger: Ledger) -> None:
    attention_class = require(module, "UlyssesSPAttentionHF")
    register = require(attention_class, "register_with_transformers").__func__

    @functools.wraps(register)
    def register_with_transformers(*args: Any, **kwargs: Any) -> Any:
        groups = register(*args, **kwargs)
        _hook_registered(ledger)
        return groups

    ledger.replace(attention_class, "register_with_transformers", classmethod(register_with_transformers))
    ledger.wrap(require(module, "UlyssesSPDataLoaderAdapter"), "refill", dataloader.wrap_refill)
    _hook_registered(ledger)


def leave_shards_alone(module: ModuleType, ledger: Ledger) -> None:
    """For runs that skip the hook. A rank that unpacked or refused its own shard would leave the others waiting."""

    def is_sharded(model: Any, arguments: Arguments) -> bool:
        return (sequence_parallel.NAME, MODULE) not in engine.active and is_registered(model)

    third_party.leave_packing_to(is_sharded, ledger)


def is_registered(model: Any) -> bool:
    """Whether this model's attention function is Ulysses', with or without the hook."""
    function = sys.modules[_ALL_MODELS].ALL_ATTENTION_FUNCTIONS.get(model.config._attn_implementation)
    return function is not None and (origin(function) == MODULE or hasattr(function, "ulysses"))


def _hook_registered(ledger: Ledger) -> None:
    """Ulysses registers itself by replacing a function in transformers' table of attention functions."""
    for name, function in list(getattr(sys.modules.get(_ALL_MODELS), "ALL_ATTENTION_FUNCTIONS", {}).items()):
        if origin(function) == MODULE:
            _Hook(name, function).install(ledger)


class _Hook:
    def __init__(self, implementation: str, registered: Function) -> None:
        self.implementation, self.registered = implementation, registered
        if (ulysses := inspect.getclosurevars(inspect.unwrap(registered)).nonlocals.get("uattn")) is None:
            raise UpstreamChanged("Ulysses' attention function no longer holds an UlyssesSPAttentionHF")
        self.ulysses = ulysses
        self.shard = sequence_parallel.Shard(ulysses.process_group, ulysses.sp_rank, ulysses.world_size)
        # For each model that has been called, the function of `sequence_parallel` that plans its calls, if any.
        self.planners: weakref.WeakKeyDictionary[Any, Function | None] = weakref.WeakKeyDictionary()
        self.tower_modules: weakref.WeakSet[Any] = weakref.WeakSet()
        self.exchange_eagerly = torch.compiler.disable(self.exchange)

    def install(self, ledger: Ledger) -> None:
        modeling = sys.modules[_ALL_MODELS]
        self.table = modeling.ALL_ATTENTION_FUNCTIONS
        # It passes for the function that Ulysses replaced, which is all that it runs wherever rows are whole.
        self.function = functools.update_wrapper(functools.partial(self.attend), self.ulysses.attn)
        vars(self.function)["ulysses"] = self.ulysses
        self.table[self.implementation] = self.function
        ledger.on_undo(self.uninstall)
        ledger.intercept(modeling.PreTrainedModel, "__call__", self.wrap_call)
        third_party.leave_packing_to(lambda model, _: self.is_sharded(model), ledger)

    def uninstall(self) -> None:
        if self.table.get(self.implementation) is self.function:
            self.table[self.implementation] = self.registered

    def is_on_for(self, module: Any) -> bool:
        return module.training or not getattr(self.ulysses, "disable_in_eval", False)

    def is_sharded(self, model: Any) -> bool:
        if model.config._attn_implementation != self.implementation or not self.is_on_for(model):
            return False
        # Other code may have taken Ulysses out of the table again. The compiler cannot read that attribute.
        return torch.compiler.is_compiling() or getattr(self.table[self.implementation], "ulysses", 0) is self.ulysses

    def wrap_call(self, site: Site) -> Function:
        # Both talk to other ranks or read tensors on the host, so they stay out of a compiled graph.
        plan, run_eagerly = torch.compiler.disable(self.plan), torch.compiler.disable(lambda run: run())
        # After that graph break, the compiler would trace the plugin's other hooks on this method piece by piece.
        unhooked = beneath_ours(site.owner.__call__)

        def call(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            original, is_compiling = site.original_of(model), torch.compiler.is_compiling()
            run = plan(model, original, args, kwargs) if site.is_on() else None
            if run is not None:
                return run_eagerly(run)
            return unhooked(model, *args, **kwargs) if is_compiling else original(*args, **kwargs)

        return call

    def plan(self, model: Any, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Function | None:
        if model not in self.planners:
            self.planners[model] = self.find_planner(model)
        if (planner := self.planners[model]) is None:
            return None
        arguments: Arguments = backbones.named_arguments(model, args, kwargs)
        text_model = model if planner is sequence_parallel.text_model_call else adapters.text_model_of(model)
        if not self.is_sharded(text_model) or tokens_of(arguments) is None:
            return None
        return planner(model, original, arguments, self.shard)

    def find_planner(self, model: Any) -> Function | None:
        if model in self.tower_modules:
            return None
        if backbones.is_backbone(model):
            return sequence_parallel.text_model_call
        if (text_model := adapters.text_model_of(model)) is None or text_model.config is model.config:
            return None
        if adapters.adapter_of(model) is not None:
            towers = (child for child in model.children() if child is not text_model)
            self.tower_modules.update(module for tower in towers for module in tower.modules())
        return sequence_parallel.vision_model_call

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Takes the place of Ulysses' function in transformers' table. That one drops every mask, even in eval mode."""
        if not self.is_on_for(module) or module in self.tower_modules:
            function = self.ulysses.attn
        elif isinstance(attention_mask, WholeRowMask) or not torch.compiler.is_compiling():
            function = self.exchange_eagerly
        else:
            # Whatever the unpatched function can run stays in the compiled graph.
            fits = _has_positions(kwargs) and len(query) == self.ulysses.batch_size
            function = self.registered if fits else self.exchange_eagerly
        return function(module, query, key, value, attention_mask, *args, **kwargs)

    def exchange(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Run Ulysses' own forward, with the mask applied where it calls the attention function."""
        has_positions = _has_positions(kwargs)
        # Ulysses gathers the position ids in every layer, and fails on a model that passes none down.
        kwargs["position_ids"] = kwargs["position_ids"].contiguous() if has_positions else query.new_zeros(1, 1)

        def attend_to_whole_rows(*inputs: Any, position_ids: Tensor, **options: Any) -> Any:
            options["position_ids"] = position_ids if has_positions else None
            if isinstance(mask, WholeRowMask):
                return mask.attend(self.ulysses.attn, *inputs, **options)
            # A caller who runs the text model's `forward` directly has not been checked yet.
            if has_positions and not getattr(module, "layer_idx", None):
                sequence_parallel.refuse_packed_rows(position_ids, self.implementation)
            return self.ulysses.attn(*inputs, **options)

        # Ulysses expects as many rows as the batch has samples, but packing and padding_free make one row of them.
        shapes = {
            name: torch.Size([shape[0], len(query), *shape[2:]])
            for name, shape in vars(self.ulysses).items()
            if isinstance(shape, torch.Size)
        }
        ulysses = shallow_copy(self.ulysses, attn=attend_to_whole_rows, batch_size=len(query), **shapes)
        # It rebuilds and caches flex attention's block mask. Its write to `num_key_value_groups` stays on the view.
        block_mask = None if isinstance(mask, Tensor | WholeRowMask) else mask
        output = ulysses.forward(View(module), query, key, value, block_mask, *args, **kwargs)
        vars(self.ulysses).update({name: cached for name, cached in vars(ulysses).items() if "_cache" in name})
        return output


def _has_positions(options: dict[str, Any]) -> bool:
    return options.get("position_ids") is not None and options["position_ids"].ndim == 2
