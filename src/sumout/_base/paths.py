"""Names for the leaves of a call's arguments and result, and for a place in it, in the user's terms."""

import inspect
import linecache
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax


def argument_paths(
    fun: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    is_leaf: Callable[[Any], bool] | None = None,
) -> list[str]:
    """One name, such as `size['rows']`, for each leaf of `(args, kwargs)`."""
    try:
        parameters = list(inspect.signature(fun).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    names = [*positional[: len(args)], *(f"{rest}[{i}]" for i in range(len(args) - len(positional)))]
    named = [*zip(names, args, strict=True), *((name, kwargs[name]) for name in sorted(kwargs))]
    return [path for name, tree in named for path in _paths(name, tree, is_leaf)]


def result_paths(result: Any) -> list[str]:
    return _paths("result", result, None)


def source_text(filename: str, lineno: int) -> str:
    return linecache.getline(filename, lineno).strip()


def place_lines(filename: str | None, lineno: int | None, iteration: Sequence[int]) -> list[str]:
    """A report's lines for a source line and the steps of the loops around it."""
    lines = []
    if filename is not None and lineno is not None:
        lines.append(f"at {filename}:{lineno}")
        if text := source_text(filename, lineno):
            lines.append(f"    {text}")
    if iteration:
        lines.append(f"loop iteration: {', '.join(map(str, iteration))}")
    return lines


def _paths(root: str, tree: Any, is_leaf: Callable[[Any], bool] | None) -> list[str]:
    return [root + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree, is_leaf)]
