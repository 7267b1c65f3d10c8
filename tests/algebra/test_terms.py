"""Building, printing and evaluating terms, and what bad input is told."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

from sumout import IntractableError, algebra
from sumout.algebra import Tensor, ops

M = np.arange(6.0).reshape(2, 3)


@pytest.fixture
def x():
    return Tensor(M, ("i", "j"), label="x")


def test_operators(x):
    y = Tensor([1, 2, 4], "j")
    found = (2 - x / y * 3 + np.float64(1) * abs(-y) ** 2).evaluate("j", "i")
    np.testing.assert_allclose(found.T, 2 - M / [1, 2, 4] * 3 + [1, 4, 16])
    p, q = Tensor([True, False], "i"), Tensor([True, False], "j")
    np.testing.assert_array_equal(((p & q) | (~p & ~q)).evaluate("i", "j"), np.eye(2))


@pytest.mark.parametrize("form", [np.uint8, np.int32, np.float32, list, pd.Series])
def test_ordinary_forms_give_the_same_answer(form):
    data = form([200, 100, 3]) if form in (list, pd.Series) else np.array([200, 100, 3], form)
    x = Tensor(data, "i")
    value, adjoints = algebra.forward_backward(ops.add, ops.mul, (x * x).reduce(ops.add))
    assert value.evaluate() == 50009
    np.testing.assert_array_equal(adjoints[x].evaluate("i"), [400, 200, 6])


def test_bools_count_as_numbers():
    x = Tensor([True, True, False], "i")
    assert (x + x).reduce(ops.add).evaluate() == 4
    np.testing.assert_array_equal(Tensor([5, 7], "k")(k=x).evaluate("i"), [7, 7, 5])


@pytest.mark.usefixtures("float32")
def test_integers_do_not_wrap():
    tens = [Tensor([10, 10], "i") for _ in range(12)]
    np.testing.assert_allclose(algebra.sum_product(ops.add, ops.mul, tens, "i").evaluate(), 2e12)
    costs = Tensor([2**31 - 1, 5], "i") + Tensor([1, 1], "i")
    assert costs.reduce(ops.min).evaluate() == 6
    assert (1 - Tensor(np.uint32(4e9))).evaluate() == -4e9


def test_arithmetic_in_an_index_stays_integer():
    row, column = Tensor([0, 1], "r"), Tensor(np.array([2], np.uint64), "c")
    found = Tensor(M.ravel(), "flat")(flat=row * Tensor([3], "c") + column)
    np.testing.assert_array_equal(found.evaluate("r", "c"), M[:, 2:])
    assert (2 * row + 1).evaluate("r").dtype == int


def test_division_is_exact():
    x = Tensor([49.0, 1e308], "i")
    np.testing.assert_array_equal((x / x).evaluate("i"), [1, 1])
    assert (2 ** +Tensor(3)).evaluate() == 8


def test_terms_are_immutable():
    data = np.zeros(64)
    x = Tensor(data, "i")
    data[0] = 1
    assert x.evaluate("i")[0] == 0
    with pytest.raises(AttributeError, match="immutable"):
        x.names = ("j",)
    with pytest.raises(TypeError):
        x.sizes["i"] = 3


def test_terms_are_lazy(x):
    calls = []
    term = x.map(lambda values: calls.append(1) or values) + 1
    assert not calls
    term.evaluate("i", "j"), term.evaluate("j", "i")
    assert len(calls) == 1


def test_printing(x):
    term = (x * 2.0)(j=1).reduce(ops.add, "i")
    assert repr(x) == "x(i=2, j=3)"
    assert str(term).splitlines()[2:] == [
        "%2 = mul(%0, %1)  # i=2, j=3",
        "%3 = %2(j=1)  # i=2",
        "%4 = %3.reduce(add, ['i'])  # scalar",
    ]


def test_a_product_of_many_factors_is_never_built():
    tables = np.random.default_rng(0).normal(size=(60, 3, 3))
    factors = [Tensor(table, (f"z{t}", f"z{t + 1}")) for t, table in enumerate(tables)]
    product = functools.reduce(ops.add, factors[::2] + factors[1::2])
    want = np.log(functools.reduce(np.matmul, np.exp(tables)).sum())
    np.testing.assert_allclose(product.reduce(ops.logaddexp).evaluate(), want)
    one_by_one = functools.reduce(lambda term, name: term.reduce(ops.logaddexp, name), product.names, product)
    np.testing.assert_allclose(one_by_one.evaluate(), want)
    with pytest.raises(IntractableError, match="'z0'"):
        product.evaluate(*product.names)


def test_a_strip_gets_an_order_that_fits():
    rows, columns = 40, 8
    edges = [((r, c), (r + 1, c)) for r in range(rows - 1) for c in range(columns)]
    edges += [((r, c), (r, c + 1)) for r in range(rows) for c in range(columns - 1)]
    factors = [Tensor(np.zeros((2, 2)), (str(a), str(b))) for a, b in edges]
    names = {name for factor in factors for name in factor.names}
    assert not algebra.sum_product(ops.logaddexp, ops.add, factors, names, memory_budget=2**16).names


@pytest.mark.parametrize("gap", [0, 2000])
@pytest.mark.parametrize("sum_op", [ops.logaddexp, ops.max])
def test_large_contractions_do_not_underflow(sum_op, gap):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 20, 30)), rng.normal(size=(25, 30, 2))
    a[:, :, ::2] -= gap
    b[:, 1::2] -= gap
    a[0, 0] = -np.inf

    def product(a):
        return (Tensor(a, ("n", "i", "k")) + Tensor(b, ("j", "k", "n"))).reduce(sum_op, "k").evaluate(*"nij")

    table = a[:, :, None] + b.transpose(2, 0, 1)[:, None]
    np.testing.assert_allclose(product(a), table.max(3) if sum_op is ops.max else logsumexp(table, 3))
    slope = jax.grad(lambda a: product(a)[1].sum())(a)
    np.testing.assert_allclose(slope.sum(2), [np.zeros(20), np.full(20, 25)])


def test_a_maximum_of_signed_products_is_not_reordered():
    assert (Tensor([-3.0, 1.0], "i") * Tensor([-2.0, 1.0], "j")).reduce(ops.max).evaluate() == 6


BAD = {
    "two sizes": (lambda x: x + Tensor([1, 2], "j"), r"'j' has size 3 in x\(i=2, j=3\) but size 2 in Tensor"),
    "diagonal": (lambda x: x(i="j"), r"'j' has size 2 in x.*i='j'.* but size 3"),
    "parts": (lambda x: algebra.cat("i", [x, x(j=slice(2))]), "'j' has size 3"),
    "reduce": (lambda x: x.reduce(ops.add, {"k"}), r"'k'.*x\(i=2, j=3\)"),
    "substitute": (lambda x: x(k=0), r"'k'.*x\("),
    "evaluate": (lambda x: x.evaluate("i", "k"), r"'k'.*x\("),
    "too few": (lambda x: x.evaluate("i"), "'i', 'j'"),
    "eliminate": (lambda x: algebra.sum_product(ops.add, ops.mul, [x], {"k"}), r"'k'.*x\("),
    "batch": (lambda x: algebra.adjoint(ops.add, ops.mul, x, batch_vars={"k"}), r"x\(.*'k'"),
    "cat": (lambda x: algebra.cat("k", [x]), "'k'"),
    "stack": (lambda x: algebra.stack("i", [x]), "'i'"),
    "integer": (lambda x: x(j=3), r"3 is out of range for the axis 'j' of size 3.*x\("),
    "index": (lambda x: x(j=Tensor([0, 3], "k")), r"3 of the index Tensor\(k=2\) is out of range.*'j'"),
    "negative": (lambda x: x(j=Tensor([-1], "k")), "-1 of the index"),
    "known under jit": (lambda x: jax.jit(lambda: x(j=Tensor([0, 2], "k") + 1))(), "out of range"),
    "scatter": (lambda x: algebra.scatter(ops.add, x, "k", Tensor([0, 2], "i"), 2), "out of range.*'k'"),
    "scatter name": (lambda x: algebra.scatter(ops.add, x, "j", Tensor([0, 1], "i"), 2), "already has"),
    "slice": (lambda x: x(j=slice(0, 3, 0)), r"slice of the axis 'j' of x\("),
    "budget": (lambda x: x.evaluate("i", "j", memory_budget="1 GB"), "positive number of bytes"),
    "rank": (lambda x: Tensor(M, ("i",)), r"shape \(2, 3\)"),
    "repeated": (lambda x: Tensor(np.eye(2), ("i", "i")), "'i' twice"),
    "semiring": (lambda x: algebra.adjoint(ops.mul, ops.add, x), r"\(mul, add\) is not a semiring.*x\("),
    "signed": (lambda x: algebra.adjoint(ops.max, ops.mul, Tensor([-1], "i")), "negative entry"),
    "state": (lambda x: algebra.markov_product(ops.add, ops.mul, x * x(j="t"), "t", {"i": "j"}), "2 and 3"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_values_are_named(x, case):
    build, message = BAD[case]
    with pytest.raises(ValueError, match=message):
        build(x)


@pytest.mark.parametrize(
    "build",
    [
        lambda x: x + M,
        lambda x: M * x,
        lambda x: x(i=0.5),
        lambda x: x(i=[0, 1]),
        lambda x: x(i=Tensor([0.0], "k")),
        lambda x: x.reduce(jnp.add, "i"),
        lambda x: Tensor(M, {"i", "j"}),
        lambda x: x or x,
    ],
)
def test_bad_types_are_refused(x, build):
    with pytest.raises(TypeError):
        build(x)


def test_a_traced_index_is_checked_when_the_program_runs(x):
    read = jax.jit(jax.vmap(lambda index: x(i=0, j=index).evaluate()))
    np.testing.assert_array_equal(read(jnp.array([2, 1, -3])), [2, 1, 0])
    with pytest.raises(Exception, match="out of range for the axis 'j'"):
        read(jnp.array([2, 3, 0])).block_until_ready()
