"""Kept names, tapes, extensions, transformations and scale."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sumout import algebra
from sumout.algebra import AdjointTape, Op, Tensor, Term, ops
from sumout.errors import AxisError, MissingRuleError

REAL, LOG = (ops.add, ops.mul), (ops.logaddexp, ops.add)
W = np.array([[1.0, 2.0], [3.0, 4.0], [5.0, 0.0]])


def test_batch_vars_split_an_adjoint_along_a_sum_or_a_plate():
    x, w, v = Tensor([2.0, 3.0], "i"), Tensor(W, ("b", "i")), Tensor([1.0, 10.0], "k")
    summed = algebra.adjoint(*REAL, (x * w * v).reduce(ops.add), batch_vars={"b"})
    np.testing.assert_allclose(summed[x].evaluate("b", "i"), 11 * W)
    np.testing.assert_allclose(summed[v].evaluate("k", "b"), [[8, 18, 10]] * 2)
    plated = algebra.adjoint(*REAL, (x * w).reduce(ops.add, "i").reduce(ops.mul, "b"), batch_vars="b")
    np.testing.assert_allclose(plated[x].evaluate("b", "i"), W * [[180], [80], [144]])


def test_a_term_inside_and_outside_a_batch_is_refused():
    x, w = Tensor([2.0, 3.0], "i"), Tensor(W, ("b", "i"))
    adjoints = algebra.adjoint(*REAL, ((x * w).reduce(ops.add, "b") * x).reduce(ops.add), batch_vars="b")
    np.testing.assert_allclose(adjoints[w].evaluate("b", "i"), [[4, 9]] * 3)
    with pytest.raises(AxisError, match="inside and outside the batch 'b'"):
        adjoints[x]


def test_a_long_free_axis_is_never_squared():
    index = np.arange(200_000) % 3
    x, w = Tensor([1.0, 2.0, 3.0], "i"), Tensor(np.arange(200_001.0), "n")
    adjoints = algebra.adjoint(*REAL, x(i=Tensor(index, "n")) * w(n=slice(1, None)))
    np.testing.assert_array_equal(adjoints[x].evaluate("n", "i"), np.eye(3)[index] * w.data[1:, None])
    np.testing.assert_array_equal(adjoints[w].evaluate("n")[1:], index + 1)


def test_partial_products_of_a_long_contraction_have_adjoints():
    factors = [Tensor(np.ones((2, 2)), (f"z{t}", f"z{t + 1}")) for t in range(40)]
    first = factors[0] * factors[1]
    adjoints = algebra.adjoint(*REAL, functools.reduce(ops.mul, factors[2:], first).reduce(ops.add))
    np.testing.assert_array_equal(adjoints[first].evaluate("z0", "z1", "z2"), np.full((2, 2, 2), 2.0**38))


def test_tape():
    x, y = Tensor([2.0, 3.0], "i"), Tensor([5.0, 7.0], "j")
    with AdjointTape() as tape:
        square, unused = x * x, y + 1
        root = square.reduce(ops.add, "i")
    adjoints = tape.adjoint(*REAL, root)
    np.testing.assert_array_equal(adjoints[square].evaluate("i"), [1, 1])
    np.testing.assert_array_equal(adjoints[unused].evaluate("j"), [0, 0])
    chosen = tape.adjoint(*REAL, root, targets=[x])
    assert list(chosen) == [x]
    np.testing.assert_array_equal(chosen[x].evaluate("i"), [4, 6])
    with pytest.raises(KeyError, match="identity"):
        adjoints[x * x]
    with pytest.raises(ValueError, match="identity"):
        tape.adjoint(*REAL, root, targets=[x * x])


def test_a_missing_rule_is_an_error_unless_no_target_needs_it():
    x, y = Tensor([2.0, 3.0], "i"), Tensor([5.0, 1.0], "i")
    root = (x + ops.max(y, 2.0)).reduce(ops.logaddexp)
    with pytest.raises(MissingRuleError, match=r"`max` in the semiring \(logaddexp, add\)"):
        algebra.adjoint(*LOG, root)
    np.testing.assert_allclose(algebra.adjoint(*LOG, root, targets=[x])[x].evaluate("i"), [5, 2])


def test_functions_and_quotients_have_real_adjoints():
    x = Tensor([2.0, 3.0], "i")
    adjoints = algebra.adjoint(*REAL, (x.map(jnp.exp) - 1 / x).reduce(ops.add))
    np.testing.assert_allclose(adjoints[x].evaluate("i"), np.exp([2, 3]) + np.array([1 / 4, 1 / 9]))


class Cumulative(Term):
    def __init__(self, source, name, reverse=False):
        self.name, self.reverse = name, reverse
        super().__init__([source], source.sizes)

    def compute(self, values):
        return jax.lax.cumsum(values, self.names.index(self.name), self.reverse)


@algebra.register_rule(Cumulative)
def cumulative_rule(sum_op, prod_op, term, adjoint):
    return [Cumulative(adjoint, term.name, not term.reverse)] if sum_op is ops.add else NotImplemented


def test_a_registered_term():
    x, scale = Tensor([1.0, 2.0, 3.0], "t"), Tensor(2.0)
    adjoints = algebra.adjoint(*REAL, Cumulative(x * scale, "t"))
    np.testing.assert_array_equal(adjoints[x].evaluate("t"), [6, 4, 2])
    np.testing.assert_array_equal(adjoints[scale].evaluate("t"), [1, 3, 6])
    with pytest.raises(MissingRuleError, match="Cumulative"):
        algebra.adjoint(*LOG, Cumulative(x, "t"))


def test_a_registered_rule_for_an_operation():
    norm = Op("norm", jnp.hypot, 0.0)
    algebra.register_rule(norm)(lambda s, p, term, adjoint: [adjoint * x / term for x in term.operands])
    x = Tensor([3.0], "i")
    root = norm(x, Tensor([4.0, 0.0], "j")).reduce(ops.add)
    np.testing.assert_allclose(algebra.adjoint(*REAL, root)[x].evaluate("i"), [1.6])
    y = Tensor([3.0, 0.0, 4.0], "i")
    np.testing.assert_allclose(algebra.adjoint(*REAL, y.reduce(norm))[y].evaluate("i"), [0.6, 0, 0.8])


def test_a_registered_semiring():
    widest, narrowest = Op("widest", jnp.maximum, -np.inf), Op("narrowest", jnp.minimum, np.inf)
    trans = Tensor([[[5.0, 1.0], [2.0, 2.0]], [[3.0, 4.0], [9.0, 9.0]]], ("t", "a", "b"))
    with pytest.raises(ValueError, match="not a semiring"):
        algebra.adjoint(widest, narrowest, trans)
    algebra.register_semiring(widest, narrowest)
    root = algebra.markov_product(widest, narrowest, trans, "t", {"a": "b"}).reduce(widest)
    value, adjoints = algebra.forward_backward(widest, narrowest, root)
    assert value.evaluate() == 4
    np.testing.assert_array_equal(adjoints[trans].evaluate("t", "a", "b"), [[[4, 9]] * 2, [[5, 5], [2, 2]]])
    with pytest.raises(ValueError, match="does not distribute"):
        algebra.register_semiring(ops.mul, ops.add)
    with pytest.raises(ValueError, match="its zero and its one"):
        algebra.register_semiring(ops.max, ops.max)


def test_a_plate_does_not_cancel():
    x = Tensor([-1e300, 1.0, 2.0], "i")
    adjoints = algebra.adjoint(*LOG, x.reduce(ops.add))
    np.testing.assert_array_equal(adjoints[x].evaluate("i"), [3, -1e300, -1e300])


def leave_one_out(values):
    x = Tensor(values, "i")
    return algebra.adjoint(*REAL, x.reduce(ops.mul))[x].evaluate("i")


def test_adjoints_under_jit_vmap_and_grad():
    values = jnp.array([[0.0, 2.0, 3.0], [0.0, 0.0, 5.0]])
    np.testing.assert_array_equal(jax.jit(jax.vmap(leave_one_out))(values), [[6, 0, 0], [0, 0, 0]])
    np.testing.assert_array_equal(
        jax.jit(jax.jacrev(leave_one_out))(values[1]), [[0, 5, 0], [5, 0, 0], [0] * 3]
    )


def test_terms_cross_transformations():
    x = Tensor(W, ("b", "i"))
    found = jax.jit(lambda x: (x * x).reduce(ops.add, "b"))(x)
    np.testing.assert_array_equal(found.evaluate("i"), [35, 20])
    slope = jax.grad(lambda x: (x * x).reduce(ops.add).evaluate())(x)
    np.testing.assert_array_equal(slope.evaluate("b", "i"), 2 * W)


def test_a_term_evaluated_inside_jit_keeps_no_tracer():
    x = Tensor([1.0, 2.0], "i")
    value, adjoints = algebra.forward_backward(*REAL, (x * x(i="j") * x(i="k")).reduce(ops.add))
    run = lambda: value.evaluate() + adjoints[x].evaluate("i")
    with jax.checking_leaks():
        np.testing.assert_array_equal(jax.jit(run)(), [54, 54])
    np.testing.assert_array_equal(run(), [54, 54])


def test_float32_stays_float32():
    x = Tensor(np.ones((2, 2, 2), np.float32), ("t", "a", "b"))
    root = algebra.markov_product(*LOG, x + 1, "t", {"a": "b"})
    value, adjoints = algebra.forward_backward(*LOG, root(a=0).reduce(ops.logaddexp))
    assert value.evaluate().dtype == adjoints[x].evaluate(*x.names).dtype == np.float32


def test_a_hundred_thousand_nodes():
    x = term = Tensor([1.0, 2.0], "a")
    for _ in range(33_334):
        term = ops.max(*[term(a="b")(b="a")] * 2)
    value, adjoints = algebra.forward_backward(ops.max, ops.add, term.reduce(ops.max))
    assert len(adjoints) > 100_000
    assert value.evaluate() == 2
    np.testing.assert_array_equal(adjoints[x].evaluate("a"), [0, 0])
    assert len(str(value)) < 10_000 and len(repr(value)) < 200


GROUPS = Tensor([1, 0, 1, 1, 1], "t")
TWICE = {
    "plate": lambda s, p, x: x.reduce(p, ["t", "a"]),
    "scatter": lambda s, p, x: algebra.scatter(p, x, "g", GROUPS, 3),
    "chain": lambda s, p, x: algebra.markov_product(s, p, x, "t", {"a": "b"}),
}


@pytest.mark.parametrize("case", TWICE)
def test_adjoints_of_adjoints(case):
    rng = np.random.default_rng(0)
    data, direction = rng.uniform(0.5, 1.5, (2, 5, 2, 2))
    data[0, 0, 0] = data[2, 0, 0] = 0

    def derivatives(ring, data, direction):
        x = Tensor(data, ("t", "a", "b"))
        root = TWICE[case](*ring, x).reduce(ring[0])
        along = ring[1](algebra.adjoint(*ring, root)[x], Tensor(direction, x.names)).reduce(ring[0])
        return root.evaluate(), algebra.adjoint(*ring, along)[x].evaluate(*x.names)

    @jax.jit
    def run(data):
        slope = jax.grad(lambda data: derivatives(REAL, data, direction)[0])
        logs = derivatives(LOG, jnp.log(data), np.log(direction))[1]
        return jax.jvp(slope, (data,), (direction,))[1], derivatives(REAL, data, direction)[1], jnp.exp(logs)

    want, *found = run(data)
    np.testing.assert_allclose(found, [want, want], rtol=1e-10)


def test_a_third_adjoint():
    x = Tensor([0.0, 2.0, 3.0, 5.0], "i")
    root = x.reduce(ops.mul)
    for position in (0, 1):
        root = algebra.adjoint(*REAL, root)[x](i=position)
    np.testing.assert_array_equal(algebra.adjoint(*REAL, root)[x].evaluate("i"), [0, 0, 5, 3])
