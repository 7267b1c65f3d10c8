"""Generated expressions, against brute force and jax.grad."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sumout import algebra
from sumout.algebra import Tensor, ops
from tests.algebra import reference
from tests.algebra.expressions import expressions
from tests.algebra.reference import RINGS


def compiled(function):
    """One program without optimisation compiles far faster than its operations one by one."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def check_adjoints(root):
    ring, wanted = root.ring, [root.adjoint(node) for node in root.nodes]

    def run():
        value, adjoints = algebra.forward_backward(ring.sum_op, ring.prod_op, root.term)
        found = [adjoints[n.term].evaluate(*names) for n, (names, _) in zip(root.nodes, wanted, strict=True)]
        return value.evaluate(*root.sizes), found

    value, found = compiled(run)()
    np.testing.assert_allclose(value, root.value(), rtol=1e-10, atol=1e-12, err_msg=str(root.term))
    for node, got, (_, want) in zip(root.nodes, found, wanted, strict=True):
        np.testing.assert_allclose(
            got, want, rtol=1e-10, atol=1e-12, err_msg=f"{node.term!r} in\n{root.term}"
        )


def check_marginals(root):
    ring, total = root.ring, root.value()
    if total == ring.zero:
        return
    leaves = [node for node in root.nodes if isinstance(node.term, Tensor)]
    found = compiled(
        lambda: [
            algebra.marginals(ring.sum_op, ring.prod_op, root.term)[n.term].evaluate(*n.sizes) for n in leaves
        ]
    )()
    for node, got in zip(leaves, found, strict=True):
        np.testing.assert_allclose(got, np.exp(node.value() + root.adjoint(node)[1] - total), atol=1e-10)


def check_draws(root, draws=4000):
    """Each variable takes each state as often as the marginal of the term that it is summed from says."""
    total, sums = root.value(), [(node, *each) for node in root.nodes for each in node.summed]
    if total == root.ring.zero or not sums:
        return

    def run():
        states, found = algebra.sample(ops.logaddexp, ops.add, root.term, jax.random.key(0), {"n": draws}), {}
        for i, (node, name, _) in enumerate(sums):
            try:
                found[i] = states[name, node.term].data.reshape(draws, -1)
            except KeyError as error:
                assert "several times" in str(error)
        return found

    for i, states in compiled(run)().items():
        node, name, source = sums[i]
        # Only this sum's uses of the source count.
        inflow = root.adjoint(node)[1]
        shape = [size if other in node.sizes else 1 for other, size in source.sizes.items()]
        shares = np.exp(source.value() + np.reshape(inflow, shape) - total)
        want = shares.sum(tuple(axis for axis, other in enumerate(source.sizes) if other != name))
        counts = (np.asarray(states)[..., None] == np.arange(len(want))).sum(1)
        assert (abs(counts.mean(0) - want) <= (5 * counts.std(0) + 0.1) / draws**0.5).all(), str(root.term)


@pytest.mark.parametrize("name", RINGS)
@settings(max_examples=6)
@given(data=st.data())
def test_adjoints_match_brute_force(name, data):
    check_adjoints(data.draw(expressions(RINGS[name])))


@settings(max_examples=5)
@given(expressions(RINGS["log"], closed=True))
def test_marginals_match_brute_force(root):
    check_marginals(root)


@settings(max_examples=5)
@given(expressions(RINGS["log"], closed=True, without=["chain"]))
def test_draws_match_brute_force(root):
    check_draws(root)


@settings(max_examples=8)
@given(st.data())
def test_real_adjoints_match_jax_grad(data):
    root = data.draw(expressions(RINGS["real"], closed=True))
    leaves = [node for node in root.nodes if isinstance(node.term, Tensor)]

    def total(arrays):
        terms = {n.term: Tensor(x, n.term.names) for n, x in zip(leaves, arrays, strict=True)}
        return reference.rebuilt(root.term, terms).evaluate()

    def run(arrays):
        adjoints = algebra.adjoint(root.ring.sum_op, root.ring.prod_op, root.term)
        return jax.grad(total)(arrays), [adjoints[n.term].evaluate(*n.term.names) for n in leaves]

    for want, got in zip(*compiled(run)([node.term.data for node in leaves]), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-10, atol=1e-12)
