"""What refusals and explanations tell the user."""

import html

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sumout
from sumout import Discrete
from sumout._graph.refusals import Cause

WEIGHTS = np.random.default_rng(0).normal(size=60)


def refusal_of(logp, support, *args, **options):
    with pytest.raises(sumout.IntractableError) as caught:
        sumout.marginalize(logp, support, **options).explain(*args)
    return caught.value


def grid(z):
    return (z[1:] * z[:-1]).sum() + (z[:, 1:] * z[:, :-1]).sum() * 0.5


def uneven_chain(z):
    return jnp.sin((z[1:] + 0.3 * z[:-1]) * np.arange(1.0, 5000)).sum()


@pytest.mark.parametrize(
    ("logp", "support", "cause", "words"),
    [
        (lambda z: jnp.sin(WEIGHTS @ z), Discrete(2, 60), Cause.WIDE_TABLE, "as a sum of terms"),
        (lambda z: jnp.sin(WEIGHTS[:3] @ z), Discrete(999, 3), Cause.MANY_STATES, "999 x 999 x 999"),
        (grid, Discrete(2, (40, 40)), Cause.DENSE_GRAPH, "couple fewer neighbours"),
        (uneven_chain, Discrete(500, 5000), Cause.MANY_TABLES, "4,999 of the widest, which is 500 x 500"),
    ],
)
def test_each_cause_has_its_own_rewrite(logp, support, cause, words):
    error = refusal_of(logp, support)
    assert error.refusal.cause is cause and words in str(error) and "test_reports.py:" in str(error)
    assert [other for other in Cause if other.value[1] and other.value[1] in str(error)] == [cause]
    assert not error.refusal.fitting


def test_the_variables_that_fit_do_fit():
    def logp(z):
        return jnp.sin(WEIGHTS @ z["used"] + z["label"]).sum() + z["other"].sum()

    support = {"label": Discrete(3, 99), "other": Discrete(2, 5), "used": Discrete(2, 60)}
    error = refusal_of(logp, support)
    assert "Keep label, other in `support`, and make used an argument" in error.__notes__[-1]
    kept = {name: support[name] for name in error.refusal.fitting}
    m = sumout.marginalize(lambda z, used: logp(z | {"used": used}), kept)
    assert np.isfinite(jax.jit(m)(np.ones(60, int)))


def test_variables_from_a_loop_are_given_together():
    def logp(z):
        return jnp.sin(sum(WEIGHTS[i] * z[f"used{i}"] for i in range(12)) + z["label"])

    support = {"label": Discrete(2)} | {f"used{i}": Discrete(3) for i in range(12)}
    assert refusal_of(logp, support, memory_budget=2**16).refusal.fitting == ("label",)


def test_names_stay_text_in_a_notebook():
    name = "<script>$x$ & y</script>"
    shown = sumout.marginalize(lambda z: z[name].sum(), {name: Discrete(2, 3)}).explain()._repr_html_()
    assert "<script>" not in shown and html.escape(name) in shown and shown.count("<details") == 3


def test_a_slow_model_says_so():
    def explained(states):
        return sumout.marginalize(
            lambda z: jnp.sin(z[1:] + 0.31 * z[:-1]).sum(), Discrete(states, 3000)
        ).explain()

    slow = explained(100)
    assert explained(3).slow is None
    assert f"{slow.work:,} table entries" in slow.slow and "100 x 100" in slow.slow and slow.slow in str(slow)
