"""Keep PyTensor's rewrites from reading a triangle of a matrix that the graph does not read.

A symmetric, triangular or Cholesky solve reads half of its matrix, and the other half may hold anything.
Several rewrites take the whole matrix to be what the half stands for. PyTensor even takes a symmetric solve
as a promise about its matrix, and then drops every transpose of that matrix from the graph.
"""

import copy
from collections.abc import Callable
from typing import Any

import pytensor.tensor as pt
from pytensor.assumptions import SYMMETRIC, check_assumption
from pytensor.compile.mode import optdb
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import NodeRewriter, dfs_rewriter, node_rewriter
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.linalg import cho_solve, cholesky, solve
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.products import KroneckerProduct

type _Condition = Callable[[FunctionGraph, Apply], bool]

_TAG = "sumout_triangles"
_SYMMETRIC = ("sym", "her", "pos")


def _setting(node: Apply | None, name: str) -> Any:
    """A property of the node's core Op, or None."""
    return None if node is None else getattr(getattr(node.op, "core_op", None), name, None)


def _unwrapped(x: Variable) -> tuple[Variable, bool]:
    """The matrix behind added batch axes and a transpose, and whether there was a transpose."""
    transposed = getattr(x.owner_op, "is_left_expanded_matrix_transpose", False)
    is_view = transposed or getattr(x.owner_op, "is_left_expand_dims", False)
    return x.owner.inputs[0] if is_view else x, transposed


def _matrix(node: Apply) -> Variable:
    return _unwrapped(node.inputs[0])[0]


def _is_general_solve(fgraph: FunctionGraph, node: Apply) -> bool:
    return _setting(node, "assume_a") == "gen"


def _reads_both_diagonals(fgraph: FunctionGraph, node: Apply) -> bool:
    return not any(_setting(each, "unit_diagonal") for each in (node, node.inputs[1].owner))


def _is_general_inverse(fgraph: FunctionGraph, node: Apply) -> bool:
    return not any(_setting(inverse, "hermitian") for inverse in (node, _matrix(node).owner))


def _splits_into_factors(fgraph: FunctionGraph, node: Apply) -> bool:
    """One triangle of `kron(a, b)` holds both triangles of `b`."""
    product = _matrix(node).owner
    reads_half = isinstance(node.op.core_op, Cholesky) or _setting(node, "hermitian")
    if product is None or not (reads_half and isinstance(product.op, KroneckerProduct)):
        return True
    return check_assumption(fgraph, product.inputs[1], SYMMETRIC)


# The first reads the lower triangle. The second takes `det(a)` from `cholesky(a)` whatever `a` is, and in
# PyTensor 3.3.0 from an LU factorization without its sign.
_NEVER = ("psd_solve_to_chol_solve", "det_of_matrix_factorized_elsewhere")
# Each of these runs only where its condition holds.
_CONDITIONS: dict[str, _Condition] = {
    "inv_of_inv": _is_general_inverse,
    "inv_of_orthogonal_to_transpose": _is_general_inverse,
    "lift_linalg_of_expanded_matrices": _splits_into_factors,
    "orthogonal_solve_to_transpose_matmul": _is_general_solve,
    "paired_triangular_solves_to_cho_solve": _reads_both_diagonals,
    "solve_of_inv_to_matmul": _is_general_solve,
}


def keeping_triangles(rewrites: RewriteDatabaseQuery) -> RewriteDatabaseQuery:
    """The same rewrites, with those of this module in the place of PyTensor's."""
    return rewrites.including(_TAG).excluding(*_NEVER, *_CONDITIONS)


def _only_if(condition: _Condition, rewrite: NodeRewriter) -> NodeRewriter:
    @node_rewriter(rewrite.tracks())
    def guarded(fgraph: FunctionGraph, node: Apply) -> Any:
        return condition(fgraph, node) and rewrite.transform(fgraph, node)

    return guarded


@node_rewriter([Blockwise])
def _solve_by_cholesky(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """A solve and its gradient, which transposes the matrix, then share one factor."""
    if _setting(node, "assume_a") != "pos":
        return None
    (a, b), [x], lower = node.inputs, node.outputs, _setting(node, "lower")
    if not a.dtype.startswith("complex"):
        a, transposed = _unwrapped(a)
        lower = lower != transposed
    factor = cholesky(a.astype(x.dtype), lower=lower)
    return [pt.atleast_Nd(cho_solve((factor, lower), b, b_ndim=_setting(node, "b_ndim")), n=x.ndim)]


@node_rewriter([Blockwise, Scan])
def _make_triangles_explicit(fgraph: FunctionGraph, node: Apply) -> Any:
    """Leave no symmetric solve, also in loops, for later rewrites to draw conclusions from."""
    if isinstance(node.op, Scan):
        if not any(_setting(inner, "assume_a") in _SYMMETRIC for inner in node.op.fgraph.toposort()):
            return None
        body = node.op.fgraph.unfreeze()
        _EXPLICIT.rewrite(body)
        return node.op.clone_with_inner_graph(body).make_node(*node.inputs).outputs
    if (structure := _setting(node, "assume_a")) not in ("sym", "her"):
        return _solve_by_cholesky.transform(fgraph, node)
    a, b = node.inputs
    is_read = pt.tri(a.shape[-1], dtype="bool")
    is_hermitian = structure == "her" and a.dtype.startswith("complex")
    whole = pt.where(
        is_read if _setting(node, "lower") else is_read.T, a, a.mT.conj() if is_hermitian else a.mT
    )
    if is_hermitian:
        whole = pt.where(is_read & is_read.T, whole.real, whole)
    return [solve(whole, b, b_ndim=_setting(node, "b_ndim"))]


_EXPLICIT = dfs_rewriter(_make_triangles_explicit, ignore_newtrees=True)

if "sumout_explicit_triangles" not in optdb:
    # Before the rewrites of scans, and again once named-axis tensors have been lowered.
    optdb.register("sumout_explicit_triangles", _EXPLICIT, _TAG, position=0.04)
    optdb.register("sumout_explicit_after_xtensor", copy.copy(_EXPLICIT), _TAG, position=0.095)
    # For a general solve that PyTensor has proved to be positive definite.
    optdb["stabilize"].register("sumout_cholesky", _solve_by_cholesky, _TAG, use_db_name_as_tag=False)
    for _stage in (optdb[name] for name in ("canonicalize", "stabilize", "specialize")):
        for _name in filter(_stage.__contains__, _CONDITIONS):
            _guarded = _only_if(_CONDITIONS[_name], _stage[_name])
            _stage.register(f"sumout_{_name}", _guarded, _TAG, use_db_name_as_tag=False)
