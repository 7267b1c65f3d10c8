"""Read the options of the public functions, which share their keywords with the model's own arguments."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any


def as_names(names: str | Iterable[str] | None) -> tuple[str, ...] | None:
    return None if names is None else (names,) if isinstance(names, str) else tuple(names)


def own_keyword(model: Callable[..., Any], kwargs: dict[str, Any], name: str) -> Any:
    """Take an option out of `kwargs`. It is None if it is absent, or if the model takes that keyword."""
    if name not in kwargs:
        return None
    parameters = inspect.signature(model).parameters
    if name in parameters and parameters[name].kind is not inspect.Parameter.POSITIONAL_ONLY:
        return None
    if any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
        warnings.warn(
            f"`{name}` goes to the model, which takes any keyword. If it is meant for sumout, pass a model "
            f"without `**kwargs`, such as `lambda: model(...)`. If not, name `{name}` among its arguments.",
            stacklevel=3,
        )
        return None
    return kwargs.pop(name)
