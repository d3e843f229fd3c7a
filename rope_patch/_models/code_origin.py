"""Follows the code that a class or a function can run, and names the first piece that comes from an unknown package.

Functions are told apart by the globals that they were compiled with, since `functools.wraps` copies their names.
"""

import dis
import functools
import re
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

from rope_patch._models import FAMILIES
from rope_patch._patching.ledger import is_ours, layers
from rope_patch._patching.patch import home, origin

# PEFT methods that change weights, or the output for each token by itself. The tests train with every method.
_PEFT_METHODS = """
    adalora beft boft c3a cpt deft delora fourierft frod glora gralora hira hra ia3 ln_tuning loha lokr lora miss oft
    osf paca peanut psoft randlora road shira supertuning tinylora trainable_tokens unilora vblora vera waveft
    multitask_prompt_tuning p_tuning prompt_tuning
""".split()  # noqa: SIM905
_PEFT = (
    rf"peft\.(peft_model|utils|tuners\.(tuners_utils|lycoris_utils|_buffer_dict|lora\.dora"
    rf"|({'|'.join(_PEFT_METHODS)})\.(layer|model|bnb)))\b"
)
# A user's own files may well be called unsloth_helpers.py or kernels.py.
_UNSLOTH_AND_KERNELS = r"unsloth(_zoo)?\.|unsloth_compiled_module_|kernels\.(_internals|layer)\b"
# Modules whose layer classes are known, besides torch's and the model family's own.
KNOWN_CLASSES = re.compile(
    rf"{_PEFT}|transformers\.(activations|pytorch_utils|integrations\.(hub_kernels|finegrained_fp8|mxfp4))\b"
    r"|(bitsandbytes\.nn|liger_kernel\.transformers|fla\.modules)\b|" + _UNSLOTH_AND_KERNELS
)
# Packages whose functions those classes may call, or be patched with.
_KNOWN_FUNCTIONS = re.compile(
    rf"{_PEFT}|(torch|transformers|accelerate|trl|deepspeed|bitsandbytes|liger_kernel|causal_conv1d"
    r"|flash_attn|einops|huggingface_hub|rope_patch|fla\.(ops|modules|utils))\b|" + _UNSLOTH_AND_KERNELS
)
# What a forward pass may run without any code naming it.
_ENTRY_POINTS = ("forward", "__call__", "_call_impl", "__getattr__", "__getattribute__")
_INSTANCE_ATTRIBUTES = frozenset({"_old_forward", "_hf_hook", "_loss_function", "lora_variant"})

# The methods of a registered family that have been tested to do what transformers' own do.
vouched_for: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Inspection:
    """One search for unknown code. With a class, it also follows the methods and globals that the code refers to."""

    def __init__(self, cls: type | None = None) -> None:
        self._class = cls
        self._seen: dict[int, Any] = {}
        # Every attribute name that the code refers to, and every lookup on which the answer depends.
        self.names: set[str] = set()
        self.lookups: list[tuple[Mapping[str, Any], str, Any]] = []

    def first_unknown(self, code: Any) -> str | None:
        waiting = [code]
        for value in waiting:
            if value is None or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            if isinstance(value, MethodType | staticmethod | classmethod):
                waiting.append(value.__func__)
            elif isinstance(value, property):
                waiting.append(value.fget)
            elif isinstance(value, functools.partial):
                waiting += [value.func, *filter(_is_function, value.args)]
            elif _is_known(value):
                waiting += self._callees(value)
            elif not _is_hub_kernel(value):
                return describe(value).replace(" ", ".")
        return None

    def methods(self, names: Iterable[str]) -> list[Any]:
        """All definitions of these methods in the class and its bases, since one may call the next through `super`."""
        assert self._class is not None
        names = [name for name in names if name not in self.names]
        self.names.update(names)
        namespaces = [vars(base) for base in self._class.__mro__[:-1]]
        defined = [name for name in names if any(name in namespace for namespace in namespaces)]
        return self._look_up((namespace, name) for name in defined for namespace in namespaces)

    def _look_up(self, places: Iterable[tuple[Mapping[str, Any], str]]) -> list[Any]:
        lookups = [(namespace, name, namespace.get(name)) for namespace, name in places]
        self.lookups += lookups
        return [value for _, _, value in lookups if _is_function(value)]

    def _callees(self, value: Any) -> list[Any]:
        found = [getattr(value, "__dict__", {}).get("__wrapped__")]
        # torch's and our own wrappers always declare what they wrap. A compiler's closure holds the user's backend.
        if not isinstance(value, FunctionType) or (module := home(value)).startswith(("torch.", "rope_patch.")):
            return found
        for cell in value.__closure__ or ():
            found += filter(_is_function, [_contents(cell)])
        if self._class is not None:
            attributes, names = _names_in(value.__code__)
            found += self.methods(attributes)
            if any(
                module == home(vars(base).get("forward")) or module == base.__module__ for base in self._class.__mro__
            ):
                called = self._look_up((value.__globals__, name) for name in names if name in value.__globals__)
                # A known PEFT class imports helpers from all over PEFT.
                found += [function for function in called if not home(function).startswith("peft.")]
        return found


_classes: dict[tuple[type, tuple[str, ...]], tuple[str | None, Inspection]] = {}


def inspect_class(cls: type, entry_points: tuple[str, ...] = _ENTRY_POINTS) -> tuple[str | None, frozenset[str]]:
    """The first unknown code that these methods can reach, and the attributes through which an instance may add more.

    The answer is cached for as long as every function that it looked at is still in its place.
    """
    cached = _classes.get(key := (cls, entry_points))
    if cached is None or not all(namespace.get(name) is value for namespace, name, value in cached[1].lookups):
        inspection = Inspection(cls)
        unknown = next(filter(None, map(inspection.first_unknown, inspection.methods(entry_points))), None)
        cached = _classes[key] = unknown, inspection
    return cached[0], _INSTANCE_ATTRIBUTES.union(cached[1].names)


def unknown_method(instance: Any, names: Iterable[str]) -> str | None:
    """The first of these methods that a subclass, a patch or the instance has replaced with unknown code."""
    names = list(names)
    definitions = [*map(vars(instance).get, names), *Inspection(type(instance)).methods(names)]
    return next(filter(None, map(Inspection().first_unknown, definitions)), None)


def overridden_method(instance: Any, base: type, names: Collection[str]) -> str | None:
    """The first of these methods that a subclass of `base` defines. TRL's own subclasses count too."""
    classes = type(instance).__mro__
    found = (f"{cls.__name__}.{name}" for cls in classes[: classes.index(base)] for name in names if name in vars(cls))
    return next(found, None)


def is_from_transformers(function: Callable[..., Any]) -> bool:
    return origin(function).startswith("transformers.")


def is_untouched(method: Any) -> bool:
    """Whether a method, if there is one, is transformers' own, with no wrappers but the plugin's."""
    functions = layers(getattr(method, "__func__", method))
    return method is None or all(
        is_ours(layer) or home(layer).startswith(("transformers.", "torch.", "rope_patch.")) or layer in vouched_for
        for layer in functions
    )


def describe(code: Any) -> str:
    """The module and the name of a function or a callable object, with a space between them."""
    while isinstance(code, MethodType | functools.partial):
        code = code.__func__ if isinstance(code, MethodType) else code.func
    if isinstance(code, FunctionType):
        return f"{home(code)} {code.__qualname__ if code.__name__ == code.__code__.co_name else code.__code__.co_name}"
    # Built-in functions have a module of their own. Any other object is known by its class.
    owner = code if isinstance(code, type | type(len)) else type(code)
    return f"{owner.__module__ or 'builtins'} {owner.__name__}"


def _is_known(code: Any) -> bool:
    module = describe(code).partition(" ")[0]
    if _KNOWN_FUNCTIONS.match(module) or module.partition(".")[0] in sys.stdlib_module_names - {"__main__"}:
        return True
    # Unsloth generates modules that are named after their classes, so they are known by their folder.
    folder = getattr(sys.modules.get("unsloth_zoo.compiler"), "UNSLOTH_COMPILE_LOCATION", None)
    path = Path(getattr(code, "__globals__", {}).get("__file__") or "")
    is_generated = folder is not None and path.parent.name == Path(folder).name
    return is_generated or any(family.module == module for family in FAMILIES.values())


def _is_hub_kernel(code: Any) -> bool:
    """Whether the `kernels` package has loaded it as a drop-in replacement for a layer or a function."""
    for name in ("kernels._internals.layer.layer", "kernels.layer.layer", "kernels.layer"):
        if any(code is layer.forward for layer in getattr(sys.modules.get(name), "_CACHED_LAYER", {}).values()):
            return True
    loaded: list[Any] = getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)()
    return any(
        describe(code).startswith((f"{kernel.module.__name__}.", f"{kernel.module.__name__} ")) for kernel in loaded
    )


def _is_function(value: Any) -> bool:
    return isinstance(value, FunctionType | MethodType | functools.partial | staticmethod | classmethod | property)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned.
        return None


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The attributes that the code reads from `self` or `self.args`, and the globals that it reads."""
    attributes, global_names, after_self = set(), set(), False
    for step in (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"):
        # Newer Pythons load two variables in one instruction.
        value = step.argval[-1] if step.opname.startswith("LOAD_FAST") and type(step.argval) is tuple else step.argval
        # A string constant after `self` is an argument of getattr or hasattr.
        is_attribute = after_self and step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST") and type(value) is str
        if is_attribute:
            attributes.add(value)
        elif step.opname == "LOAD_GLOBAL":
            global_names.add(value)
        elif isinstance(value, CodeType):
            attributes |= _names_in(value)[0]
            global_names |= _names_in(value)[1]
        after_self = value == ("args" if is_attribute else "self")
    return frozenset(attributes), frozenset(global_names)
