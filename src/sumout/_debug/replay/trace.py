"""Hand every `bind` made by a Python function to a handler."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import linear_util, source_info_util
from jax.extend.core import Primitive, set_current_trace, take_current_trace

type Params = dict[str, Any]
type Handler = Callable[[Primitive, list[Any], Params], Any]


class _HandlerTrace(jax.core.Trace):
    """Makes no tracers, so concrete values stay concrete and Python can branch on them."""

    __slots__ = ("handler", "parent_trace")

    def __init__(self, parent: Any, handler: Handler) -> None:
        super().__init__()
        self.parent_trace, self.handler = parent, handler
        self.requires_low = False  # Otherwise JAX drops custom derivatives before we see them.

    def _handle(self, primitive: Primitive, values: Sequence[Any], params: Params) -> Any:
        with set_current_trace(self.parent_trace):
            return self.handler(primitive, list(values), params)

    def stage_value(self, val: Any) -> Any:
        with set_current_trace(self.parent_trace):
            return self.parent_trace.stage_value(val)

    def process_primitive(self, primitive: Primitive, values: Any, params: Params, /) -> Any:
        return self._handle(primitive, values, dict(params))

    def process_custom_jvp_call(self, primitive: Any, fun: Any, jvp: Any, values: Any, /, **rest: Any) -> Any:
        return self._handle(primitive, values, dict(rest, subfuns=(fun, jvp)))

    def process_custom_vjp_call(
        self, primitive: Any, fun: Any, fwd: Any, bwd: Any, values: Any, /, **rest: Any
    ) -> Any:
        return self._handle(primitive, values, dict(rest, subfuns=(fun, fwd, bwd)))

    def process_shard_map(self, primitive: Any, fun: Any, values: Any, **rest: Any) -> Any:
        return self._handle(primitive, values, dict(rest, subfuns=(fun,)))


def call_with(handler: Handler, fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fun` with `handler(primitive, values, params)` in place of each `primitive.bind`.

    The handler's own binds go to whichever transformation is outside. Bodies are not entered.
    """
    with take_current_trace() as parent, set_current_trace(_HandlerTrace(parent, handler)):
        return fun(*args, **kwargs)


class _FoldingTrace(_HandlerTrace):
    def stage_value(self, val: Any) -> Any:
        if is_traced(val):
            return super().stage_value(val)
        with jax.core.eval_context(), take_current_trace() as eager, set_current_trace(eager):
            return eager.stage_value(val)


def _fold(primitive: Primitive, values: list[Any], params: Params) -> Any:
    """Compute a primitive now if its operands are known and it has no effects. Otherwise stage it."""
    if is_traced(values) or primitive.name == "shard_map":
        return primitive.bind(*values, **params)
    if has_python_bodies(params):
        results = call_folding(primal_function(params), *values)
        if not is_traced(results):
            return results
        forget_primal_call(params)
    elif not primitive.abstract_eval(*map(jax.typeof, values), **params)[1]:
        with jax.core.eval_context():
            return primitive.bind(*values, **params)
    return primitive.bind(*values, **params)


def call_folding(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `fun` so that, under `jit`, primitives of known values give known values.

    `jax.ensure_compile_time_eval` would also run prints, callbacks and writes to refs, once only.
    """
    with take_current_trace() as parent, set_current_trace(_FoldingTrace(parent, _fold)):
        return fun(*args, **kwargs)


@linear_util.transformation2
def _handled(fun: Callable[..., Any], handler: Handler, *args: Any) -> Any:
    return call_with(handler, fun, *args)


def has_python_bodies(params: Params) -> bool:
    """Whether this is a custom derivative or a `shard_map`, whose bodies are not yet jaxprs."""
    return "subfuns" in params


def handle_python_bodies(handler: Handler, params: Params) -> Params:
    """The same call, with its function and each of its rules run under `handler`."""
    subfuns = tuple(
        _handled(fun, handler)
        if isinstance(fun, linear_util.WrappedFun)
        else functools.partial(call_with, handler, fun)
        for fun in params["subfuns"]
    )
    return dict(params, subfuns=subfuns)


def primal_function(params: Params) -> Callable[..., Sequence[Any]]:
    """The undifferentiated function of a custom-derivative call."""
    return params["subfuns"][0].call_wrapped


def forget_primal_call(params: Params) -> None:
    """Allow the call to be bound after its `primal_function` has run; JAX expects to run it once."""
    for store in params["subfuns"][0].stores:
        if store:
            store.reset()


def bind(primitive: Primitive, values: list[Any], params: Params) -> Any:
    """The handler that changes nothing."""
    return primitive.bind(*values, **params)


def results_of(primitive: Primitive, result: Any) -> list[Any]:
    return list(result) if primitive.multiple_results else [result]


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def current_source() -> source_info_util.SourceInfo:
    """Where the bind being handled comes from.

    While JAX replays an equation, this is the place where the equation was made. The exception is a
    `custom_vjp` backward rule: user code that runs within the replay, and has a line of its own.
    """
    source = source_info_util.current()
    frame, in_rule = sys._getframe(), False
    while frame := frame.f_back:  # type: ignore[assignment]
        module, name = frame.f_globals.get("__name__") or "", frame.f_code.co_name
        if not module.startswith(("jax.", "sumout.", "contextlib", "functools")):
            in_rule = True
        elif name in ("eval_jaxpr", "backward_pass3"):
            break
        elif in_rule and name == "_custom_lin_transpose_fancy":
            return source.replace(traceback=type(source.traceback).get_traceback())  # type: ignore
    return source
