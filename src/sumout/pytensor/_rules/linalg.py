"""Products, factorizations and solvers. As in PyTensor, a singular system gives NaN."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from pytensor.graph.basic import Apply
from pytensor.sparse import math as sparse
from pytensor.tensor.blas.batched import BatchedDot
from pytensor.tensor.einsum import Einsum
from pytensor.tensor.fft import IRFFTOp, RFFTOp
from pytensor.tensor.fourier import Fourier
from pytensor.tensor.linalg.constructors import BlockDiagonal
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.decomposition.eigen import Eig, Eigh, Eigvalsh
from pytensor.tensor.linalg.decomposition.lu import LU, LUFactor, PivotToPermutations
from pytensor.tensor.linalg.decomposition.qr import QR
from pytensor.tensor.linalg.decomposition.svd import SVD
from pytensor.tensor.linalg.inverse import MatrixInverse, MatrixPinv
from pytensor.tensor.linalg.products import Expm
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.linalg.summary import Det, SLogDet
from pytensor.tensor.math import Dot
from pytensor.tensor.signal.conv import Convolve1d, Convolve2d

from sumout import dtypes
from sumout.pytensor._registry import Conversion, Rule, converts, plans
from sumout.pytensor._rules.shapes import diagonal
from sumout.pytensor._trace import Call, NeedsHostError
from sumout.pytensor._values import Value, cast, integers, is_array

# JAX's `expm` halves a matrix at most this many times, and gives NaN if its norm is then still large.
_MOST_SQUARINGS = 32


def _lapack(*classes: type, when: Callable[[Apply], bool] = lambda node: True) -> Callable[[Rule], Rule]:
    """Register a rule whose inputs all arrive in one dtype that LAPACK has."""

    def register(rule: Rule) -> Rule:
        def promoted(call: Call, *inputs: Value) -> Any:
            common = dtypes.common_in_numpy(np.float32, *(x.dtype for x in inputs))
            return rule(call, *(jnp.asarray(cast(x, common)) for x in inputs))

        plans(*classes)(lambda node: Conversion(promoted) if when(node) else None)
        return rule

    return register


def _from_triangle(a: Value, lower: bool, conjugate: bool = True) -> Value:
    """The symmetric matrix that one triangle stands for. The other triangle is never read."""
    is_lower = jnp.tri(len(a), dtype=bool)
    a = jnp.where(is_lower if lower else is_lower.T, a, a.conj().T if conjugate else a.T)
    is_hermitian = conjugate and dtypes.is_complex(a.dtype)
    return jnp.where(jnp.eye(len(a), dtype=bool), a.real, a) if is_hermitian else a


def _finite(call: Call, a: Value, error: Exception) -> Value:
    return call.check(a, [jnp.isfinite(a)], error)


@converts(Dot, BatchedDot)
def _dot(call: Call, x: Value, y: Value) -> Value:
    if isinstance(call.op, BatchedDot) and len(x) != len(y):
        raise TypeError("Shapes must match along the first dimension of BatchedDot")
    return jnp.matmul(cast(x, call.dtype), cast(y, call.dtype))


@converts(Einsum, folds="for shapes")
def _einsum(call: Call, *operands: Value) -> Value:
    return jnp.einsum(call.op.subscripts, *(cast(x, call.dtype) for x in operands))


@converts(Convolve1d, Convolve2d, static=[2])
def _convolve(call: Call, x: Value, y: Value, is_full: Value) -> Value:
    exact = call.dtype if dtypes.is_inexact(call.dtype) else np.float64
    if not dtypes.is_inexact(call.dtype):
        is_exact = abs(cast(x, exact)).sum() * abs(cast(y, exact)).max() < 2.0**53
        error = NeedsHostError("XLA convolves in floats, which these integers overflow.")
        x = call.check(x, [is_exact], error)
    convolve = jnp.convolve if x.ndim == 1 else jax.scipy.signal.convolve2d
    result = convolve(cast(x, exact), cast(y, exact), "full" if is_full else "valid")
    return result if dtypes.is_inexact(call.dtype) else cast(result, np.int64)


@converts(RFFTOp, static=[1])
def _rfft(call: Call, x: Value, shape: Value) -> Value:
    spectrum = jnp.fft.rfftn(x, integers(shape), range(-len(shape), 0))
    return jnp.stack([spectrum.real, spectrum.imag], -1)


@converts(IRFFTOp, static=[1])
def _irfft(call: Call, x: Value, shape: Value) -> Value:
    return jnp.fft.irfftn(x[..., 0] + 1j * x[..., 1], integers(shape), range(-len(shape), 0)) * shape.prod()


@converts(Fourier, static=[1, 2])
def _fourier(call: Call, x: Value, length: Value, axis: Value) -> Value:
    return jnp.fft.fft(cast(x, call.dtype), int(length), int(axis))


@plans(sparse.Dot, sparse.StructuredDot)
def plan_sparse_dot(node: Apply) -> Conversion | None:
    is_half_dense = sum(map(is_array, node.inputs)) == 1
    return Conversion(_sparse_dot) if is_half_dense and is_array(node.outputs[0]) else None


def _sparse_dot(call: Call, x: Value, y: Value) -> Value:
    if x.shape[-1] != y.shape[0]:
        raise ValueError(f"Shapes {x.shape} and {y.shape} do not match in a sparse product.")
    on_the_left = is_array(call.node.inputs[1])
    matrix, dense = (x.tocoo(), y) if on_the_left else (y.T.tocoo(), x.T)
    weights = cast(matrix.data, call.dtype).reshape(-1, *[1] * (dense.ndim - 1))
    terms = weights * jnp.asarray(cast(dense, call.dtype))[matrix.col]
    product = jax.ops.segment_sum(terms, matrix.row, matrix.shape[0])
    return product if on_the_left else product.T


@_lapack(Cholesky)
def _cholesky(call: Call, a: Value) -> Value:
    if call.trace.standalone:  # JAX's value reads the lower triangle alone, but its derivative reads both.
        a = _from_triangle(a, call.op.lower)
    factor = jax.lax.linalg.cholesky(a if call.op.lower else a.conj().T, symmetrize_input=False)
    has_failed = jnp.isnan(factor[:1, :1]) & ~jnp.isnan(a[:1, :1])
    factor = jnp.where(has_failed, np.nan, factor)  # JAX leaves the zeros of a failed one.
    return factor if call.op.lower else factor.conj().T


@_lapack(Solve)
def _solve(call: Call, a: Value, b: Value) -> Value:
    structure = call.op.assume_a
    if structure in ("sym", "her", "pos"):
        a = _from_triangle(a, call.op.lower, conjugate=structure != "sym")
    if structure == "tridiagonal":
        below, above = jnp.pad(jnp.diag(a, -1), (1, 0)), jnp.pad(jnp.diag(a, 1), (0, 1))
        x = jax.lax.linalg.tridiagonal_solve(below, jnp.diag(a), above, b.reshape(len(b), -1))
        x = x.reshape(b.shape)
    else:
        x = jsl.solve(a, b, assume_a="pos" if structure == "pos" else "gen")
    return jnp.where(jnp.isfinite(x) | ~jnp.isfinite(b).all(0), x, np.nan)


@_lapack(SolveTriangular)
def _solve_triangular(call: Call, a: Value, b: Value) -> Value:
    x = jsl.solve_triangular(a, b, lower=call.op.lower, unit_diagonal=call.op.unit_diagonal)
    return x if call.op.unit_diagonal else jnp.where((diagonal(a) == 0).any(), np.nan, x)


@_lapack(CholeskySolve)
def _cholesky_solve(call: Call, factor: Value, b: Value) -> Value:
    return jsl.cho_solve((factor, call.op.lower), b)


@_lapack(MatrixInverse)
def _inverse(call: Call, a: Value) -> Value:
    inverse = jnp.linalg.inv(a)
    is_regular = jnp.isfinite(inverse).all() | ~jnp.isfinite(a).all()
    return call.check(inverse, [is_regular], np.linalg.LinAlgError("Singular matrix"))


@_lapack(MatrixPinv)
def _pseudoinverse(call: Call, a: Value) -> Value:
    a = _from_triangle(a, lower=True) if call.op.hermitian else a
    a = call.check(a, [~jnp.isnan(a)], np.linalg.LinAlgError("SVD did not converge"))
    return jnp.linalg.pinv(a, rtol=1e-15, hermitian=call.op.hermitian)  # NumPy's cutoff.


@_lapack(Det)
def _determinant(call: Call, a: Value) -> Value:
    return jnp.linalg.det(a)


@_lapack(SLogDet)
def _log_determinant(call: Call, a: Value) -> list[Value]:
    return list(jnp.linalg.slogdet(a))


@_lapack(Eigh, Eigvalsh, when=lambda node: len(node.inputs) == 1)
def _eigh(call: Call, a: Value) -> list[Value]:
    a = _from_triangle(_finite(call, a, ValueError("array must not contain infs or NaNs")), call.op.lower)
    return list(jnp.linalg.eigh(a, symmetrize_input=False))[: len(call.node.outputs)]


@_lapack(Eig)
def _eig(call: Call, a: Value) -> list[Value]:
    a = _finite(call, a, np.linalg.LinAlgError("Array must not contain infs or NaNs"))
    return list(jnp.linalg.eig(a))


@_lapack(SVD)
def _svd(call: Call, a: Value) -> Value:
    a = call.check(a, [~jnp.isnan(a)], np.linalg.LinAlgError("SVD did not converge"))
    return jnp.linalg.svd(a, call.op.full_matrices, call.op.compute_uv)


@_lapack(QR, when=lambda node: node.op.mode != "raw")
def _qr(call: Call, a: Value) -> Value:
    return jsl.qr(a, mode=call.op.mode, pivoting=call.op.pivoting)


@_lapack(LU, when=lambda node: not node.op.p_indices)
def _lu(call: Call, a: Value) -> Value:
    return jsl.lu(_finite(call, a, ValueError("array must not contain infs or NaNs")), call.op.permute_l)


@_lapack(LUFactor)
def _lu_factor(call: Call, a: Value) -> list[Value]:
    factors, pivots = jsl.lu_factor(a)
    return [jnp.where((diagonal(factors) == 0).any(), np.nan, factors), pivots]


@converts(PivotToPermutations)
def _pivots_to_permutation(call: Call, pivots: Value) -> Value:
    inverse = jax.lax.linalg.lu_pivots_to_permutation(cast(pivots, np.int32), len(pivots))
    return inverse if call.op.inverse else jnp.argsort(inverse)


@_lapack(Expm)
def _matrix_exponential(call: Call, a: Value) -> Value:
    error = NeedsHostError("The norm of this matrix is too large for JAX's expm. Use mode='SUMOUT'.")
    a = call.check(a, [~(abs(a).sum(0) > 2.0**_MOST_SQUARINGS)], error)
    return jsl.expm(a, max_squarings=_MOST_SQUARINGS)


@converts(BlockDiagonal)
def _block_diagonal(call: Call, *blocks: Value) -> Value:
    return jsl.block_diag(*(cast(block, call.dtype) for block in blocks))
