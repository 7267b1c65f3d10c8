"""Ops that read one triangle of a matrix, given a matrix whose two triangles differ."""

import jax
import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.tensor import linalg

import sumout.pytensor
from tests.pytensor.support import REFERENCE, assert_agrees, assert_same, compiled, normal, scan

A, B = pt.dmatrix("A"), pt.dmatrix("B")
VALUES = normal(3, 3) / 2 + 3 * np.eye(3), normal(3, 2)


def pos(a, b, lower, **options):
    return linalg.solve(a, b, assume_a="pos", lower=lower, **options)


def unit_pair(lower):
    factor = linalg.cholesky(A)
    inner = linalg.solve_triangular(factor, B, lower=True, unit_diagonal=lower)
    return linalg.solve_triangular(factor.T, inner, lower=False, unit_diagonal=not lower)


def solvers(a, lower):
    half = [linalg.solve(a, B, assume_a="sym", lower=lower), linalg.solve_triangular(a, B, lower=lower)]
    return pt.stack([*half, linalg.cho_solve((a, lower), B)])


DIFFERENTIABLE = {
    "positive definite": lambda lower: pos(A, B, lower),
    "shared factor": lambda lower: pos(A, B, lower) + 2 * pos(A.T, B, lower) + 3 * pos(A, B**2, not lower),
    "batched": lambda lower: pos(A.T, B.T, lower, b_ndim=1) + pos(pt.stack([A, 2 * A]), B.T, lower, b_ndim=1),
    "in a scan": lambda lower: scan(lambda b, a: pos(a.T, b, lower), None, B, A, n_steps=2),
    "beside a determinant": lambda lower: linalg.cholesky(A, lower=lower).sum() * B + linalg.det(A),
    "beside a transpose": lambda lower: linalg.solve(A, B, assume_a="sym", lower=lower) + A.T @ B,
    "in an inner graph": lambda lower: OpFromGraph([A, B], [pos(A, B, lower)], inline=lower)(A, B) + A.T @ B,
    "of an inverse": lambda lower: solvers(linalg.inv(A), lower),
}
OTHERS = {
    "of a triangle": lambda lower: solvers(linalg.cholesky(A, lower=lower), lower),
    "of a rotation": lambda lower: solvers(linalg.qr(A)[0], lower),
    "hermitian": lambda lower: linalg.solve(A + 1j * A**2, B, assume_a="her", lower=lower),
    "unit diagonal": unit_pair,
    "kronecker": lambda lower: linalg.cholesky(linalg.kron(A, A), lower=lower),
    "hermitian inverse": lambda lower: linalg.inv(linalg.pinv(A, hermitian=True)),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE | OTHERS)
def test_values_and_gradients(name):
    outputs = [(DIFFERENTIABLE | OTHERS)[name](lower) for lower in (False, True)]
    if name in DIFFERENTIABLE:
        outputs += [g for x in outputs for g in pt.grad((x**2).sum(), [A, B])]
    assert_agrees([A, B], outputs, VALUES)


@pytest.mark.parametrize("lower", [False, True])
def test_jax_differentiates_the_triangle_that_is_read(lower):
    loss = (pos(A, B, lower) ** 2).sum()
    reference, (a, b) = compiled([A, B], loss, REFERENCE), VALUES
    steps = 1e-6 * np.eye(9).reshape(9, 3, 3)
    differences = np.reshape([reference(a + h, b) - reference(a - h, b) for h in steps], (3, 3)) / 2e-6
    value, gradient = jax.jit(jax.value_and_grad(sumout.pytensor.jaxify([A, B], loss)))(a, b)
    assert_same(value, reference(a, b))
    np.testing.assert_allclose(gradient, differences, atol=1e-8)


def test_a_solve_and_its_gradient_share_one_factor():
    function = compiled([A, B], pt.grad(pos(A, B, False).sum(), A))
    assert sum("Cholesky{" in str(node.op) for node in function.maker.fgraph.apply_nodes) == 1
