"""Each family of Ops against the Python backend."""

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.sparse as sparse
import pytensor.tensor as pt
import pytest
import scipy.sparse
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import get_mode
from pytensor.raise_op import Assert, CheckAndRaise
from pytensor.scalar.loop import ScalarLoop
from pytensor.tensor import extra_ops, linalg
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.fft import irfft, rfft
from pytensor.tensor.fourier import fft
from pytensor.tensor.signal import convolve1d, convolve2d

from tests.pytensor.support import assert_agrees, compiled, normal, positive_definite

AS_WRITTEN = get_mode("SUMOUT").clone(optimizer=None)
AWKWARD = np.array([-np.inf, -30.5, -2.0, -1.0, -0.5, 0.0, 1e-9, 0.5, 1.0, 2.5, 40.0, np.inf, np.nan])
UNARY = """abs sign ceil floor trunc round neg reciprocal log log2 log10 log1p exp exp2 expm1 sqr sqrt cos sin
tan arccos arcsin arctan cosh sinh tanh arccosh arcsinh arctanh erf erfc erfcx erfinv erfcinv sigmoid softplus
log1mexp isnan isinf gamma psi i0 i1 round_half_away_from_zero"""
BINARY = "add sub mul true_div int_div mod maximum minimum lt le eq neq arctan2"

x, y = pt.dvectors("x", "y")
a, b = pt.dmatrices("a", "b")
i, j = pt.lvectors("i", "j")
n = pt.lscalar("n")


def test_unary_functions_at_awkward_values():
    assert_agrees([x], [getattr(pt, name)(x) for name in UNARY.split()], [AWKWARD], mode=AS_WRITTEN)


@pytest.mark.parametrize(
    "dtypes", [("float64", "float64"), ("int8", "uint8"), ("int64", "float32"), ("int32", "int64")]
)
def test_binary_functions_promote_as_numpy_does(dtypes):
    inputs = [pt.vector(dtype=dtype) for dtype in dtypes]
    values = [AWKWARD if "float" in dtype else np.array([-128, -7, -1, 0, 3, 127]) for dtype in dtypes]
    grid = [v.ravel().astype(dtype) for v, dtype in zip(np.meshgrid(*values), dtypes, strict=True)]
    assert_agrees(inputs, [getattr(pt, name)(*inputs) for name in BINARY.split()], grid, mode=AS_WRITTEN)


def test_powers():
    assert_agrees([i, j], [i**j, i**3], [[2, -3, 0], [10, 3, 0]], [[2], [-1]], [[-1], [65]])
    assert_agrees([i, j], i**j, [[2, 7, 0], [64, 100, 64]], in_jax=None)
    assert_agrees([i, j], (i[j > 0] ** (j[j > 0] - 2)).sum(), [[3, 2], [0, 5]], in_jax=None)
    assert_agrees([x], [x**0, x**3, x**-1.5, 2**x], [AWKWARD], mode=AS_WRITTEN)


def test_polygamma_of_negative_arguments():
    assert_agrees([x], pt.tri_gamma(x), [[-30.5, -0.25, 0.5, 9.0]], mode=AS_WRITTEN)
    assert_agrees([x], pt.polygamma(2, x), [[0.5]], [[-1.25]], in_jax=False)


def test_special_functions_that_scipy_computes():
    assert_agrees([x], [pt.kve(1.5, x) + 1, pt.hyp2f1(1, 2, 3, x)], [[0.2, 0.7]], in_jax=False)


def test_gradient_with_a_scalar_loop():
    assert_agrees([x, y], pt.grad(pt.gammainc(x, y).sum(), x), [[0.5, 4.0], [3.0, 1.0]])


def test_scalar_loop_stops_per_element():
    state, limit = ps.float64("state"), ps.float64("limit")
    loop = Elemwise(ScalarLoop([state], [state * 2], [limit], until=state * 2 > limit))
    assert_agrees([i, x, y], loop(i, x, y), [[0, 3, 9], [1.0, 1.0, 1.0], [5.0, 50.0, 5.0]])


def test_fused_graph():
    assert_agrees(
        [x, y], pt.exp(x) * y + 2, [normal(3), normal(3)], mode=get_mode("SUMOUT").including("fusion")
    )


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "float32"])
def test_reductions(dtype):
    m = pt.matrix(dtype=dtype)
    outputs = [m.sum(), m.prod(0), m.max(1), m.min(), m.any(0), m.all(), m.argmax(), m.cumsum(0), m.mean(1)]
    outputs += [pt.sort(m.cumsum(0))]
    values = np.array([[100, 0, 3], [100, 7, 3]]).astype(dtype)
    assert_agrees([m], outputs, [values], [values[:0]], mode=AS_WRITTEN)


def test_work_along_an_axis():
    outputs = [pt.sort(a, 0), pt.argsort(a, kind="stable"), pt.cumprod(a, 1), pt.logsumexp(a, 1), a.argmin(1)]
    outputs += [pt.special.softmax(a, axis=0), pt.special.log_softmax(a, axis=1), pt.grad(a.prod(), a)]
    assert_agrees([a], outputs, [normal(3, 4)], [[[0.0, -np.inf, 0.0], [2.0, 1.0, 3.0]]], mode=AS_WRITTEN)
    assert_agrees([x, y, i], pt.searchsorted(x, y, "right", i), [[3.0, 1, 2], [2.0, 9], [1, 2, 0]])


def test_rearrangements():
    outputs = [pt.diagonal(a, 1), pt.diagonal(a, -9), pt.diag(a[0], -1), pt.tril(a), pt.roll(a, 2, 1)]
    outputs += [pt.fill_diagonal(a, 7.0), pt.fill_diagonal_offset(a, 7.0, n), pt.repeat(a, 2, 0)]
    outputs += [pt.join_dims(a), pt.split_dims(a, (1, a.shape[1]), 1), pt.stack([a, a], 1), linalg.kron(a, a)]
    assert_agrees([a, n], outputs, [normal(4, 2), -1], [normal(2, 3), 1])
    assert_agrees([x, n], pt.split_dims(x, (n, -1), 0), [normal(4), 2])


@pytest.mark.parametrize("mode", ["constant", "edge", "linear_ramp", "mean", "wrap", "reflect", "symmetric"])
def test_pad(mode):
    assert_agrees([x, n], pt.pad(x, n, mode=mode), [normal(3), 1], [normal(3), 5])


def test_indexing():
    t = pt.dtensor3("t")
    outputs = [t[i, :, j], t[:, i[:, None], j], t[n, ::-1, i], t[i, 1:].inc(1.0), t[:, j, n].set(2.0)]
    outputs += [pt.inc_subtensor(t[i], 1.0, ignore_duplicates=True), t[1:, :-1].set(3.0), t[n].inc(t[0])]
    values = normal(3, 3, 3)
    calls = [[0, 0], [1, -3], 2], [[0, 3], [1, 1], 0], [[0, 0], [-4, 1], 0], [[0, 0], [1, 1], -4], [[], [], 0]
    assert_agrees([t, i, j, n], outputs, *[[values, np.int64(p), np.int64(q), r] for p, q, r in calls])


@pytest.mark.parametrize(
    "output",
    [
        *(x[1:][n], x[:2][n], x[None][n], (x[None] + 1)[n], pt.alloc(x, 2, 3)[n], x[n + 1].set(1.0)[n + 1]),
        *(x[n + 1].inc(0), x[[0, 1, 2]], x[pt.arange(1, 4)].inc(1), x[:].set(x[:1]), x.reshape((n + 3,))),
    ],
)
def test_rewrites_keep_an_index_out_of_bounds(output):
    assert_agrees([x, n], output, [normal(3), 0], [normal(3), 2], [normal(3), -3], [normal(2), -1])


def test_known_indices():
    outputs = [a[[-2, -1]], a[[-1, 0]], a[:, [1, 2]].inc(1.0), a[[0, 1], [1, -1]], a[1, [0, 1]].set(x[:2])]
    assert_agrees([a, x], outputs, [normal(3, 3), normal(2)], [normal(2, 2), normal(2)])


def test_diagonal_of_a_product_skips_the_rest():
    function = assert_agrees([a], pt.diag(pt.exp(a @ a.T)), [normal(3, 2)])
    assert not any(isinstance(node.op, pt.math.Dot) for node in function.maker.fgraph.apply_nodes)


def test_complex_values():
    z, m = pt.zvector("z"), pt.zmatrix("m")
    values = [np.array([1j, 0, 2 - 1j]), normal(3, 3) + 1j * positive_definite(3)]
    assert_agrees([z, m], [pt.switch(z, 1, 2), linalg.solve(m, z, assume_a="her"), fft(m, 2, 0)], values)
    assert_agrees([z, m], [z.argmax(), z.max()], values, in_jax=False)


def test_hard_matrices():
    assert_agrees([a], linalg.expm(a), [[[-1e12, 0.0], [0.0, -1.0]]], in_jax=False)
    assert_agrees([a], linalg.cholesky(a), [[[np.nan, 1.0], [1.0, 2.0]]])


def test_narrow_index_into_a_long_axis():
    k = pt.bvector("k")
    assert_agrees([x, k], x[k], [normal(300), np.int8([-128, 127])])


def test_index_arithmetic():
    outputs = [*pt.unravel_index(i, (2, 3), "F"), pt.ravel_multi_index((i, j), (4, 2), "wrap", "F")]
    outputs += [pt.choose(j, a, mode="clip"), pt.choose(j, [a[0], a[1]], mode="wrap")]
    outputs += [pt.permute_row_elements(a, pt.constant([1, 0]), inverse=True)]
    assert_agrees([i, j, a], outputs, [[1, 5], [-1, 3], normal(3, 2)], [[1, 6], [0, 0], normal(3, 2)])
    assert_agrees([n], extra_ops.bartlett(n), [5], [0])


def test_masks_of_a_fixed_result_stay_in_jax():
    keep = pt.vector("keep", dtype="bool")
    outputs = [pt.log(a[keep]).sum(), a[:, keep].set(9.0), a[keep].inc(a[keep] ** 2), a[keep].sum(0)]
    values = np.array([[1.0, 2.0], [-1.0, 3.0]])
    assert_agrees([a, keep], outputs, [values, [True, False]], [values, [False, False]], [values, [True]])


def test_shapes_that_follow_from_data():
    outputs = [pt.exp(x[x > 0]), *pt.nonzero(x < 0), *pt.unique(x, return_counts=True), pt.cumsum(x[x > 0])]
    assert_agrees([x], outputs, [[1.0, -1, 1]], [[-1.0]], [normal(5)], in_jax=False)


@pytest.mark.parametrize("lower", [True, False])
def test_solvers_read_one_triangle(lower):
    outputs = [
        linalg.solve(a, b, assume_a=kind, lower=lower) for kind in ("gen", "sym", "pos", "tridiagonal")
    ]
    outputs += [
        linalg.cholesky(a, lower=lower),
        linalg.eigh(a, lower=lower)[0],
        linalg.eigvalsh(a, lower=lower),
    ]
    outputs += [linalg.solve_triangular(a, b, lower=lower), linalg.cho_solve((a, lower), b)]
    assert_agrees(
        [a, b], outputs, [positive_definite(4) + np.triu(normal(4, 4), 1), normal(4, 2)], mode=AS_WRITTEN
    )


def test_factorizations():
    outputs = [linalg.det(a), *linalg.slogdet(a), linalg.pinv(a), linalg.expm(a), linalg.block_diag(a, a)]
    outputs += [*linalg.lu(a), *linalg.lu_factor(a), *linalg.qr(a), linalg.svd(a, compute_uv=False)]
    outputs += [linalg.lu_solve(linalg.lu_factor(a), a[0]), pt.sort(abs(linalg.eig(a)[0]))]
    assert_agrees([a], outputs, [normal(3, 3)])


def test_singular_matrices():
    singular = np.array([[1.0, 1.0], [0.0, 0.0]])
    assert_agrees([a], linalg.inv(a), [singular], [normal(2, 2)], [normal(2, 3)])
    outputs = [linalg.cholesky(a), linalg.solve(a, a), linalg.solve_triangular(a, a), linalg.det(a)]
    assert_agrees([a], outputs, [singular], mode=AS_WRITTEN)


def test_signals():
    outputs = [convolve1d(a[0], x, "valid"), convolve1d(a, x), convolve2d(a, a[:2, :2]), irfft(2 * rfft(a))]
    assert_agrees([a, x], outputs, [normal(3, 4), normal(2)], [normal(2, 2), normal(3)])


def test_blockwise_broadcasts_declared_axes_only():
    t, m = pt.dtensor3("t"), pt.tensor("m", shape=(None, 1, None))
    stack = np.stack([positive_definite(2), 2 * positive_definite(2)])
    assert_agrees([t, m], linalg.solve(t, m, b_ndim=1), [stack, normal(3, 1, 2)])
    u = pt.dtensor3("u")
    assert_agrees([t, u], t @ u, [stack, stack], [stack, stack[:1]], mode=AS_WRITTEN)


def test_sparse_values():
    matrix = scipy.sparse.csr_matrix(np.triu(normal(3, 3)))
    constant = sparse.as_sparse_variable(matrix)
    outputs = [sparse.structured_dot(constant, a), sparse.dot(a, constant), sparse.dot(constant, a[0])]
    assert_agrees([a], outputs, [normal(3, 3)])
    s = sparse.csr_dmatrix("s")
    outputs = [pt.exp(sparse.structured_dot(s, a * 2)), s.T, sparse.csr_from_dense(a + 1), s]
    assert_agrees([s, a], outputs, [matrix, normal(3, 3)], in_jax=False)


def test_op_from_graph():
    op = OpFromGraph([x, n], [x.reshape((n, -1)) * 2, x.sum()])
    assert_agrees([y, n], [*op(y, n), pt.grad(op(y, n)[0].prod(), y)], [normal(4), 2], [normal(4), 3])


@pytest.mark.skipif(not hasattr(pytensor, "conditional"), reason="this PyTensor has no lazy ifelse")
def test_ifelse_runs_only_the_chosen_branch():
    function = compiled([n, x], pytensor.ifelse(n < x.size, x[n] * 2, Assert("unreachable")(x.sum(), n > 5)))
    assert function(1, [1.0, 2.0]) == 4
    assert function(9, [1.0, 2.0]) == 3
    with pytest.raises(AssertionError, match="unreachable"):
        function(3, [1.0, 2.0])
    function = compiled([n, x], pytensor.ifelse(n > 0, x.reshape((2, -1)).max(0).sum(), x.sum()))
    assert function(0, [1.0, 2.0, 3.0]) == 6


def test_adding_to_every_element():
    sums = [a[:].inc(a[0]), a[::-1].inc(a**2), a[:9, ::-1].inc(a[0]), pt.zeros_like(a)[::-1].inc(a)[::-1]]
    assert_agrees([a], sums, [normal(2, 3)], mode=AS_WRITTEN)


def test_ifelse_with_two_shapes():
    assert_agrees([n, x], pytensor.ifelse(n > 0, x[1:], pt.tile(x, 2)), [1, normal(3)], [0, normal(3)])


def test_mismatched_shapes_raise_as_numpy_does_and_cost_nothing_later():
    good = [normal(2), normal(2), normal(2, 2)]
    bad = (
        [normal(3), normal(2), normal(2, 2)],
        [normal(1), normal(2), normal(2, 2)],
        [*good[:2], normal(3, 3)],
    )
    assert_agrees([x, y, a], [a @ (x + y), pt.specify_shape(a, (2, 2))], *bad, good)


def test_first_failed_check_is_the_one_raised():
    inner = CheckAndRaise(OverflowError, "too large")(x, (x < 1).all())
    function = compiled([x, i], inner[i])
    with pytest.raises(OverflowError, match="too large"):
        function([5.0], [3])
    with pytest.raises(IndexError, match="out of bounds for axis 0 with size 1"):
        function([0.0], [3])
