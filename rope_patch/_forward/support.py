"""The allowlist: the modules, functions and hooks that give the same results when a batch's tokens are rearranged.

Anything else keeps the unoptimised path. The model is checked on every call, so later edits to it are seen.
"""

import functools
import re
import sys
import weakref
from collections.abc import Iterator
from itertools import chain, compress, filterfalse, repeat
from operator import is_, itemgetter, methodcaller
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from rope_patch._models import all_families, backbones
from rope_patch._models.code_origin import KNOWN_CLASSES, Inspection, describe, inspect_class
from rope_patch._patching.patch import COPIES, home

# torch.nn layers that treat each token independently, or only hold other modules.
_TOKENWISE = (
    nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity, nn.GELU, nn.SiLU, nn.ReLU, nn.Tanh,
    nn.Sigmoid, nn.Softplus, nn.LeakyReLU, nn.Mish, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList,
    nn.ParameterDict,
)  # fmt: skip
# These mix positions. They are known only where transformers puts them: in towers and in linear attention.
_UPSTREAM_ONLY = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.AvgPool1d, nn.AvgPool2d, nn.MultiheadAttention)
# Wrappers that compile, shard or checkpoint the module inside, and pass its arguments on unchanged.
_TRANSPARENT = re.compile(r"torch\.(_dynamo|nn\.parallel|distributed\.(fsdp|algorithms))\.|deepspeed\.runtime\.engine")
# Hooks that move, cast or record tensors. NEFTune's, tensor parallelism's and most of PEFT's depend on the rows.
_KNOWN_HOOKS = re.compile(
    r"(transformers|peft)\.\S+ \S*(make_inputs_require_grads?|output_capturing_hook)$"
    r"|(torch\.distributed\.(fsdp|_composable)|torch\.utils\.module_tracker|deepspeed\.(runtime|utils)|trl)\b"
    r"|(unsloth|unsloth_zoo|rope_patch)\."
)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_NEED_A_LOOK = (*_HOOKS, "lora_variant", "_hf_hook", "scale_grad_by_freq")
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_MODELS = ("model", "tower")
# The tables in which a model looks functions up, and the setting of the model or its config that names the key.
_TABLES = (
    ("transformers.modeling_utils", "ALL_ATTENTION_FUNCTIONS", "_attn_implementation"),
    ("transformers.integrations.moe", "ALL_EXPERTS_FUNCTIONS", "_experts_implementation"),
    ("transformers.loss.loss_utils", "LOSS_MAPPING", "loss_type"),
)
_UNKNOWN = "which is not known to treat each token independently"

# The classes that the user has declared safe, with the forward that each had then.
declared: "weakref.WeakKeyDictionary[type, Any]" = weakref.WeakKeyDictionary()


def unknown_code(*models: nn.Module | None, towers: bool = True) -> str | None:
    """A sentence that names the first unknown code in these models and the way out, or None if all of it is known.

    Args:
        towers: Whether to check the image and audio encoders too.
    """
    walk = _Walk(towers)
    for hook in (hook for kind in _HOOKS for hook in getattr(torch_module, f"_global{kind}").values()):
        if problem := walk.hook_problem(hook):
            return f"every module {problem}"
    for model in (model for model in models if model is not None):
        if found := walk.first_problem(model):
            path = next(path for path, module in model.named_modules() if module is found[0])
            return f"{f'the module {path}' if path else 'the model'} {found[1]}"
    return None


class _Walk:
    """A model with adapters has thousands of modules, so those of one class and place are checked together."""

    def __init__(self, towers: bool) -> None:
        self._towers, self._inspection = towers, Inspection()
        self._seen: set[nn.Module | None] = {None}
        self._judge_class: Any = functools.cache(_judge_class)

    def first_problem(self, model: nn.Module) -> tuple[nn.Module, str] | None:
        # Each group has the modelling file of the enclosing transformers model, and the kind of its parents.
        waiting = [] if model in self._seen else [([model], "", "")]
        self._seen.add(model)
        for modules, family, parent in waiting:
            problem, names, family, kind = self._judge_class(type(modules[0]), family, parent)
            if kind == "tower" and not self._towers:
                continue
            if problem is not None:
                return modules[0], problem
            states = list(map(vars, modules))
            if type(modules[0]) not in _NEVER_CALLED and (kind in _MODELS or _may_add_code(states)):
                for module, state in zip(modules, states, strict=True):
                    if problem := self._instance_problem(module, state, names, kind):
                        return module, problem
            waiting += [(children, family, kind) for children in self._new_children_by_class(states)]
        return None

    def _new_children_by_class(self, states: list[dict[str, Any]]) -> list[list[nn.Module]]:
        """This runs on every call, so it loops over the modules in C and not in Python."""
        tables = filter(None, map(itemgetter("_modules"), states))
        children = list(filterfalse(self._seen.__contains__, chain.from_iterable(map(methodcaller("values"), tables))))
        self._seen.update(children)
        classes = list(map(type, children))
        return [list(compress(children, map(is_, classes, repeat(cls)))) for cls in dict.fromkeys(classes)]

    def hook_problem(self, hook: Any) -> str | None:
        name = describe(hook)
        if _KNOWN_HOOKS.match(name):
            return None
        advice = "Leave out neftune_noise_alpha." if "neftune" in name else "Remove the hook to turn this on."
        advice = "Call model.enable_input_require_grads() instead." if "require_grad" in name else advice
        return f"has the hook {name.replace(' ', '.')}, {_UNKNOWN}. {advice}"

    def _instance_problem(self, module: Any, state: dict[str, Any], names: frozenset[str], kind: str) -> str | None:
        for hooks in filter(None, map(state.get, _HOOKS)):
            if problem := next(filter(None, map(self.hook_problem, hooks.values())), None):
                return problem
        if state.get("scale_grad_by_freq"):
            return "has scale_grad_by_freq=True, so its gradient depends on how often a token is computed."
        for name in names.intersection(state):
            for value in _plug_ins(name, state[name]):
                if code := self._inspection.first_unknown(value):
                    return f"runs {code} as its {name.strip('_')}, {_UNKNOWN}. Remove it to turn this on."
        for path, table, setting in _TABLES if kind in _MODELS else ():
            key = getattr(module, setting, None) or getattr(module.config, setting, None)
            key = key or ("ForCausalLM" if setting == "loss_type" else None)
            if code := self._inspection.first_unknown(getattr(sys.modules.get(path), table, {}).get(key)):
                return f"gets {code} from {table}, {_UNKNOWN}. Use transformers' own function to turn this on."
        return None


def _may_add_code(states: list[dict[str, Any]]) -> bool:
    """A quick test, since most modules have no hooks and no functions of their own."""
    has_functions = any(map(callable, chain.from_iterable(map(dict.values, states))))
    return has_functions or any(any(map(dict.get, states, repeat(name))) for name in _NEED_A_LOOK)


def _plug_ins(name: str, value: Any) -> Iterator[Any]:
    """The code that an instance attribute brings into the forward pass."""
    if name == "lora_variant":
        yield from (variant for variant in value.values() if not type(variant).__name__.startswith("Dora"))
    elif name == "_hf_hook":
        yield from getattr(value, "hooks", [value])
    elif callable(value):
        yield value


def _judge_class(cls: Any, family: str, parent: str) -> tuple[str | None, frozenset[str], str, str]:
    """The class's problem, the attributes that its forward reads, and the family and kind that its children see."""
    # FSDP2 makes subclasses instead of wrappers, and those are judged like any other subclass.
    bases = [base for base in cls.__mro__ if issubclass(base, nn.Module) and base is not nn.Module]
    if bases and all(_TRANSPARENT.match(base.__module__) for base in bases):
        return None, frozenset(), family, parent
    is_model = backbones.is_model_class(cls)
    kind = ("model" if backbones.takes_tokens(cls) else "tower") if is_model else "layer"
    files = [COPIES.get(base.__module__, base.__module__) for base in (cls, *bases)]
    own_family = next(filter(_is_modelling_file, files), None) if is_model else family
    if cls in declared and declared[cls] is cls.forward:
        return None, frozenset({"forward", "_old_forward"}), own_family or family, "declared"
    is_torch_layer = issubclass(cls, _TOKENWISE) or (parent == "declared" and _is_covered_by_a_declaration(cls))
    # A family may import a layer from another, as Qwen2.5-VL's norm is Qwen2's on transformers 4.
    is_imported = _is_modelling_file(files[0]) and getattr(sys.modules.get(family), cls.__name__, None) is cls
    is_upstream = is_imported or own_family in files or any(map(KNOWN_CLASSES.match, files))
    is_placed_by_upstream = issubclass(cls, _UPSTREAM_ONLY) and parent in ("model", "tower", "layer", "adapter")
    code, names = inspect_class(cls) if is_upstream or is_torch_layer or is_placed_by_upstream else ("", frozenset())
    problem = None
    if code is not None:
        what = f"is a {cls.__name__}" + (f" that runs {code}" if code else "")
        way_out = f"If it does, declare that with rope_patch.register_module({cls.__name__})."
        problem = f"{what}, {_UNKNOWN}. {way_out}"
    if not is_model and not is_upstream:
        # A container passes on who made it, unless that may have been the user.
        kind = parent if parent in ("declared", "adapter") else "torch"
    return problem, names, own_family or family, "adapter" if files[0].startswith("peft.") else kind


def _is_covered_by_a_declaration(cls: Any) -> bool:
    """Batch norms are left out, since `check` runs them in eval mode, where they do not mix tokens."""
    return home(cls.forward).startswith("torch.") and not issubclass(cls, nn.modules.batchnorm._NormBase)


def _is_modelling_file(module: str) -> bool:
    return module.startswith("transformers.models.") or any(family.module == module for family in all_families())
