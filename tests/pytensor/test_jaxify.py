import jax
import jax.numpy as jnp
import numpy as np
import pytensor
import pytensor.sparse as sparse
import pytensor.tensor as pt
import pytensor.xtensor  # PyMC imports it, and it registers a second inlining rewrite.
import pytest
import scipy.sparse
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import disconnected_grad, grad_clip
from pytensor.raise_op import Assert
from pytensor.scan.utils import until

from sumout import TracedStructureError
from sumout.pytensor import jaxify
from sumout.pytensor._jaxify import trace_graph
from tests.pytensor.support import REFERENCE, assert_same, compiled, scan

x, w, n, i = pt.dvector("x"), pt.dscalar("w"), pt.lscalar("n"), pt.lvector("i")
POINTS = np.array([[0.2, 0.5, 0.9], [0.7, 0.1, 0.4]])


class Straight(OpFromGraph):
    def pullback(self, inputs, outputs, seeds):
        return seeds


COSTS = {
    "elementwise": pt.softplus(x - 0.5) * pt.gammaln(x) + pt.logsumexp(x),
    "scan": scan(lambda u, h: pt.tanh(u * h), [x], [x[0]]),
    "stopped scan": scan(lambda h: (h * x[0] + x[1], until(h < 1)), outputs_info=[9 + x[2]], n_steps=20)[-1],
    "branch": pytensor.ifelse(x[0] > 0.5, pt.log(x[0] - 0.5), x[1] ** 2),
    "mask": pt.log(x[x > 0.3] - 0.3).sum(),
    "mask and a parameter": pt.sqrt((10 * x)[x > 0.3] - x[0] - 1).sum(),
    "masked write and a parameter": x[x > 0.3].set(x[0] * pt.log1p(-x[x > 0.3])) ** 2,
    "cholesky": pt.linalg.cholesky(pt.outer(x, x**2) + 2 * pt.eye(3)),
    "scipy function": pt.kve(1.5, x),
    "shape of betainc": pt.betainc(x, np.float64(2), 0.3),
    "sparse": sparse.dot(sparse.as_sparse_variable(scipy.sparse.csr_matrix(POINTS)), x) ** 2,
    "stopped gradients": x * disconnected_grad(x) + 9 * grad_clip(x, -1, 1),
    "own gradient": OpFromGraph([x], [x**2], pullback=lambda inputs, outputs, seeds: [7 * seeds[0]])(x),
    "own gradient, inlined": OpFromGraph([x], [x**2], pullback=lambda _, __, seeds: seeds, inline=True)(x),
    "own gradient, in a subclass": Straight([x], [pt.round(x)])(x),
    "xlogy at zero": pt.special.xlogy(x - 0.5, x) + pt.special.xlog1py(x - 0.2, x) + pt.logaddexp(x, 800),
}


@pytest.mark.parametrize("name", COSTS)
def test_jit_grad_and_vmap_agree_with_pytensor(name):
    cost = COSTS[name].sum()
    reference = compiled([x], [cost, pt.grad(cost, x)], REFERENCE.clone(linker="vm"))
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(jaxify([x], cost))))(POINTS)
    for point, value, gradient in zip(POINTS, values, gradients, strict=True):
        for found, expected in zip([value, gradient], reference(point), strict=True):
            assert_same(found, expected, rtol=1e-7)


def test_static_input_must_be_concrete():
    function = jaxify([x, n], [x.reshape((n, -1))])
    assert jax.jit(function, static_argnums=function.static_argnums)(np.ones(6), 3)[0].shape == (3, 2)
    with pytest.raises(TracedStructureError, match="'n'"):
        jax.jit(function)(np.ones(6), 3)


def test_window_at_a_traced_position():
    function = jaxify([x, n], x[n : n + 2].sum())
    np.testing.assert_array_equal(
        jax.vmap(function, (None, 0))(np.arange(4.0), np.arange(4)), [1, 3, 5, np.nan]
    )
    assert function(np.arange(4.0), 3) == 3


def test_ragged_scan_is_unrolled():
    function = jaxify([x], scan(lambda k: x[:k].sum(), [pt.arange(4)]))
    np.testing.assert_array_equal(jax.jit(function)(np.ones(3)), np.arange(4))


def test_shared_variables_are_read_once():
    scale = pytensor.shared(np.array([2.0]))
    function = jaxify([w], w * scale)
    scale.get_value(borrow=True)[:] = 5
    assert function(1) == 2


def test_generators_are_keys():
    rng = pt.random.rng("rng")
    function = jaxify([rng, w], pt.random.gamma(w, scale=2.0, size=4000, rng=rng, return_next_rng=True))
    key, draws = jax.jit(function)(jax.random.key(0), 0.7)
    assert abs(draws.mean() - 1.4) < 0.1 and (function(key, 0.7)[1] != draws).all()
    assert abs(jax.grad(lambda shape: function(key, shape)[1].mean())(0.7) - 2) < 0.15


def test_how_failures_surface():
    function = jaxify([x, i], Assert("positive")(x, (x > 0).all())[i].sum())
    with pytest.raises(AssertionError, match="positive"):
        function([-1.0], [0])
    with pytest.raises(IndexError):
        function([1.0], [1])
    assert np.isnan(jax.jit(jax.grad(function))(np.array([-1.0]), np.array([0]))).all()
    found = jax.vmap(function)(np.array([[2.0], [-1.0], [2.0]]), np.array([[0], [0], [1]]))
    np.testing.assert_array_equal(found, [2, np.nan, np.nan])
    integers = jax.jit(jaxify([i, n], i[n]))
    assert integers(np.arange(3), 2) == 2
    with pytest.raises(Exception, match="out of bounds"):
        integers(np.arange(3), 3).block_until_ready()


def test_hook_sees_elementwise_conditions():
    checks = []

    def collect(value, check):
        checks.append(check)
        return value

    trace_graph([x, i], Assert()(x, (x > 0).all())[i], on_check=collect)([1.0, -1.0], jnp.array([0, 2, 1]))
    assert [check.conditions[0].tolist() for check in checks] == [[True, False], [True, False, True]]


def test_float32_graph_leaves_the_default_precision(float32):
    v = pt.fvector("v")
    function = jaxify([v], (v[pt.arange(2)] ** 2).sum())
    value, gradient = jax.jit(jax.value_and_grad(function))(np.float32([1, 2, 3]))
    assert (value, gradient.tolist(), gradient.dtype) == (5, [2, 4, 0], np.float32)


@pytest.mark.parametrize("arguments", [([1.0],), ([[1.0]], [0]), ([1.0], [0.5]), ([1j], [0])])
def test_bad_arguments(arguments):
    with pytest.raises(TypeError):
        jaxify([x, i], x[i])(*arguments)


def test_window_whose_bounds_may_wrap_round_is_static():
    byte = pt.scalar("byte", dtype="uint8")
    function = jaxify([x, byte], x[byte - 1 : byte + 1])
    assert function.static_argnums == (1,)
    assert function(np.arange(4.0), 2).tolist() == [1, 2]
