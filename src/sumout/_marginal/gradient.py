"""The gradient of the log total: by the chain rule, and by limits at the rare points where that gives NaN."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from sumout._base.arrays import usual_promotion
from sumout._base.batching import all_in_batch
from sumout._ir import rules
from sumout._ir.program import Program
from sumout._marginal.summations import Summation
from sumout._optimize.limits import limit_gradient
from sumout.errors import IntractableError

_is_deferred = ContextVar("limits_are_deferred", default=False)


@contextlib.contextmanager
def deferring_limits() -> Iterator[None]:
    """Gradients traced within this call Python for limits, which compiles them when they are first needed.

    They are about two thirds of a gradient's program. The numbers are the same, but a program that calls
    Python cannot be exported or cached on disk.
    """
    token = _is_deferred.set(True)
    try:
        yield
    finally:
        _is_deferred.reset(token)


def with_limits(log_total: Callable[..., Array], summation: Summation) -> Callable[..., Array]:
    """The same function of the parameters. Its higher derivatives are those of the chain rule."""
    function = jax.custom_jvp(log_total)

    @functools.partial(function.defjvp, symbolic_zeros=True)
    @usual_promotion()
    def _(parameters: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        active = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
        primals, tangents = [parameters[i] for i in active], [tangents[i] for i in active]

        def of_active(*varied: Array) -> Array:
            given = dict(zip(active, varied, strict=True))
            return log_total(*(given.get(i, x) for i, x in enumerate(parameters)))

        if _has_nonlinear_rule(summation.tables.program):
            return jax.jvp(of_active, primals, tangents)
        try:
            total, pull = jax.vjp(of_active, *primals)
            gradient = list(pull(jnp.ones_like(total)))
        except Exception:  # There may be a forward mode alone, as for `while`. If not, JAX raises it again.
            return jax.jvp(of_active, primals, tangents)
        *plain, fixed_total = lax.stop_gradient([*gradient, total])
        is_finite = functools.reduce(operator.and_, [jnp.isfinite(x).all() for x in plain], np.True_)
        limits = lax.cond(
            all_in_batch(is_finite | ~jnp.isfinite(fixed_total)),
            lambda given: plain,
            lambda given: [
                jnp.where(jnp.isfinite(x) | ~jnp.isfinite(fixed_total), x, limit)
                for x, limit in zip(plain, _by_limits(summation, given, active), strict=True)
            ],
            lax.stop_gradient(list(parameters)),
        )
        products = ((x * t).real.sum() for x, t in zip(_in_place_of(gradient, limits), tangents, strict=True))
        return total, sum((x.astype(total.dtype) for x in products), jnp.zeros_like(total))

    return function


def _by_limits(summation: Summation, parameters: Sequence[Array], active: Sequence[int]) -> list[Array]:
    executor = summation.executor

    def posterior(values: list[Array]) -> tuple[list[Array], Sequence[Array | None]]:
        constant, *tables = values
        # Adjoints do not divide among devices, and may not fit where the marginals do.
        if executor.cost().devices is None:
            with contextlib.suppress(IntractableError):
                adjoints = [-constant, *executor.adjoints(tables, range(len(tables)))[1]]
                return [lax.exp(adjoint + x) for adjoint, x in zip(adjoints, values, strict=True)], adjoints
        return [jnp.ones_like(constant), *executor.factor_marginals(tables)[1]], [None] * len(values)

    def limits(*given: Array) -> list[Array]:
        found = limit_gradient(summation.tables.log_values(), given, active, posterior)
        return [x.astype(given[i].dtype) for i, x in zip(active, found, strict=True)]

    if not _is_deferred.get():
        return limits(*parameters)
    later = jax.enable_x64(jax.config.jax_enable_x64)(usual_promotion()(jax.jit(limits)))
    return jax.pure_callback(later, [parameters[i] for i in active], *parameters, vmap_method="sequential")


@jax.custom_jvp
def _in_place_of(old: list[Array], new: list[Array]) -> list[Array]:
    """The new values, with the derivatives of the old ones."""
    return new


_in_place_of.defjvp(lambda primals, tangents: (_in_place_of(*primals), tangents[0]))


def _has_nonlinear_rule(program: Program) -> bool:
    """Whether a backward rule, such as one that clips, has to see the true cotangent."""
    return any(
        rules.tangents_if_linear(step, rules.differentiable_operands(step)) is None
        if step.name == "custom_vjp_call"
        else any(map(_has_nonlinear_rule, step.bodies))
        for step in program.steps
    )
