"""The checks that expect a transform to change nothing."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sumout._debug.intercept.callback import callback_transform
from sumout._debug.replay import trace
from sumout.testing._case import Case, Finding, Outputs
from sumout.testing._compare import differences, layout_findings
from sumout.testing._derivatives import gradient, is_differentiable
from sumout.testing._inputs import other_example

_EXAMPLES = 3


def repeat(case: Case) -> Iterator[Finding]:
    # Sums on a GPU are not the same from run to run.
    rtol = None if jax.default_backend() != "cpu" else np.finfo(float).tiny
    return differences(case.call(), case, rtol=rtol, allowance=lambda path, expected: 0.0)


def jit(case: Case) -> Iterator[Finding]:
    return differences(case.call(jax.jit(case.fresh())), case)


def remat(case: Case) -> Iterator[Finding]:
    yield from differences(case.call(jax.checkpoint(case.fresh())), case)
    if not is_differentiable(case):
        return
    plain = replace(case, run=gradient(case, case.run))
    try:
        expected = plain.expected
    except Exception:  # Not the fault of remat; the check of derivatives says whether it is one at all.
        return
    yield from differences(case.call(gradient(case, jax.checkpoint(case.fresh()))), plain, want=expected)


def named_scope(case: Case) -> Iterator[Finding]:
    with jax.named_scope("outer"):
        return differences(case.call(jax.named_call(case.run, name="inner")), case)


def intercept(case: Case) -> Iterator[Finding]:
    return differences(case.call(callback_transform(case.run, trace.bind)), case)


def eval_shape(case: Case) -> Iterator[Finding]:
    return layout_findings(jax.eval_shape(case.fresh(), *case.inputs), case.expected)


def vmap(case: Case) -> Iterator[Finding]:
    if not case.inputs:
        return iter(())

    def loop(*stacked: Any) -> Outputs:
        results = [case.run(*(x[i] for x in stacked)) for i in range(_EXAMPLES)]
        return jax.tree.map(lambda *rows: jnp.stack(rows), *results)

    looped = replace(case, run=loop, inputs=_stacked(case, [True] * len(case.inputs)))
    return differences(looped.call(jax.vmap(case.run)), looped)


def batched(case: Case, arguments: Collection[str] | None) -> Iterator[Finding]:
    """The function given a leading axis on `arguments`, or on all of them, against `vmap`."""
    mapped = [arguments is None or is_among(name, arguments) for name in case.names]
    run = jax.vmap(case.run, tuple(0 if is_mapped else None for is_mapped in mapped))
    stacked = replace(case, run=run, inputs=_stacked(case, mapped))
    try:
        own = stacked.call(case.run)
    except Exception:
        if _is_a_batch_already(case, run):
            return iter(())
        raise
    return differences(own, stacked)


def is_among(name: str, arguments: Collection[str]) -> bool:
    return any(name == root or name.startswith((root + "[", root + ".")) for root in arguments)


def _is_a_batch_already(case: Case, mapped: Callable[..., Outputs]) -> bool:
    """For a function that takes one batch axis at most, and was given one."""
    try:
        return not any(differences(case.call(mapped), case))
    except Exception:
        return False


def _stacked(case: Case, mapped: Sequence[bool]) -> list[jax.Array]:
    """The user's inputs and some others. Those that the function refuses are replaced by the user's."""
    rng, examples = np.random.default_rng(0), [list(case.inputs)]
    for number in range(1, _EXAMPLES):
        inputs = [
            other_example(x, number, rng) if on else x for x, on in zip(case.inputs, mapped, strict=True)
        ]
        examples.append(inputs if _accepts(case, inputs) else examples[0])
    return [jnp.stack(rows) if on else rows[0] for on, *rows in zip(mapped, *examples, strict=True)]


def _accepts(case: Case, inputs: Sequence[Any]) -> bool:
    try:
        return not any(layout_findings(case.call(inputs=inputs), case.expected))
    except Exception:
        return False
