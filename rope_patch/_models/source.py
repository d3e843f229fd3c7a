"""Inspects transformers' source code, so that a patch can verify its assumptions before it is installed."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rope_patch._patching import Unsupported, UpstreamChanged, origin, parameter_names, require


class Forward:
    """The parsed source of a class's `forward`. Its assertions raise `Unsupported`, which skips the patch."""

    def __init__(self, module: ModuleType, class_name: str, *needed_parameters: str) -> None:
        self.owner = require(module, class_name)
        self.label = f"{class_name}.forward"
        source = origin(self.owner.forward)
        if source != module.__name__:
            raise Unsupported(f"{self.label} was replaced by {source}")
        body = inspect.unwrap(self.owner.forward)
        self.parameters = parameter_names(body, *needed_parameters)
        self.nodes, self.names = _parsed(body)

    def uses(self, name: str) -> None:
        if name not in self.names:
            raise UpstreamChanged(f"{self.label} no longer uses {name}")

    def calls_to(self, callee: str) -> list[ast.Call]:
        return [node for node in self.nodes if isinstance(node, ast.Call) and _name(node.func).endswith(callee)]

    def keywords_to(self, callee: str) -> set[str]:
        return {word.arg for call in self.calls_to(callee) for word in call.keywords if word.arg}

    def passes_kwargs_to(self, callee: str) -> bool:
        """Whether something whose name ends in ``callee`` is called, and always with ``**kwargs``."""
        calls = self.calls_to(callee)
        return bool(calls) and all(any(word.arg is None for word in call.keywords) for call in calls)

    def must_pass_kwargs_to(self, callee: str) -> None:
        if not self.passes_kwargs_to(callee):
            raise UpstreamChanged(f"{self.label} no longer passes its keyword arguments to {callee}")

    def must_only_pass_on(self, name: str, *callees: str) -> None:
        """Require that the variable `name` is only passed to `callees`, and is never indexed or computed with."""

        def is_variable(node: ast.AST) -> bool:
            return getattr(node, "id", None) == name

        for node in self.nodes:
            if isinstance(node, ast.Call) and not _name(node.func).endswith((*callees, "isinstance")):
                is_read = any(map(is_variable, (*node.args, *(word.value for word in node.keywords))))
            elif isinstance(node, ast.BinOp):
                is_read = is_variable(node.left) or is_variable(node.right)
            else:
                is_read = isinstance(node, ast.Attribute | ast.Subscript) and is_variable(node.value)
            if is_read:
                raise Unsupported(f"{self.label} now reads {name} itself")


# Several patches look at the same forward, and parsing it takes most of their installation time.
@functools.lru_cache(256)
def _parsed(function: Callable[..., Any]) -> tuple[tuple[ast.AST, ...], frozenset[str]]:
    nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    leaves = (ast.expr_context, ast.Constant, ast.keyword, ast.arg, ast.operator)
    return tuple(node for node in nodes if not isinstance(node, leaves)), frozenset(map(_name, nodes))


def _name(node: ast.AST) -> str:
    return str(getattr(node, "id", None) or getattr(node, "attr", ""))
