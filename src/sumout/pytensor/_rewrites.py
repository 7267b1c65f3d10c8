"""Which of PyTensor's rewrites run before a graph goes to JAX, and ours in the place of inexact ones."""

from typing import Any

from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import Mode, optdb
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, graph_rewriter, node_rewriter
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.link.jax.linker import JAXLinker
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.scan.rewriting.trace import scan_reduce_trace_rewrite
from pytensor.tensor.basic import ExtractDiag
from pytensor.tensor.rewriting.subtensor_lift import extract_diag_lift_pass, local_subtensor_of_batch_dims
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor, unflatten_index_variables

from sumout.pytensor._lower.ops import ForcedStatic, has_own_gradient, is_forced_static
from sumout.pytensor._triangles import keeping_triangles
from sumout.pytensor._values import is_array

REQUIRED = ("minimum_compile", "lazy_ifelse", "sumout_forced_static")

# These take an index or a length to be valid: `x[1:][-3]` would read `x[0]`, and `x[[0, 1, 2]]` would give
# two elements if there are only two. XLA does the same simplifications, with the checks kept.
DROP_CHECKS = (
    "extract_diag_lift_pass",
    "local_adv_idx_to_slice",
    "local_advanced_inc_subtensor_remove_broadcastable_index",
    "local_advanced_read_of_write_constant_indices",
    "local_advanced_subtensor_remove_broadcastable_index",
    "local_incsubtensor_of_zeros",
    "local_read_of_write_same_indices",
    "local_reshape_chain",
    "local_reshape_to_dimshuffle",
    "local_setsubtensor_of_constants",
    "local_slice_read_of_write",
    "local_subtensor_SpecifyShape_lift",
    "local_subtensor_merge_integer",
    "local_subtensor_of_adv_subtensor",
    "local_subtensor_of_alloc",
    "local_subtensor_of_batch_dims",
    "local_subtensor_of_expand_dims",
    "local_useless_inc_subtensor",
    "local_useless_reshape",
    "local_useless_slice",
    "local_useless_split",
)

# The rewrites tagged "jax" are picked by name: the others mask the wrong axis of a matrix, or
# insert Ops that only the stock dispatch can run. `local_split_dims` refuses a length of -1.
DEFAULT = RewriteDatabaseQuery(
    include=[
        "fast_run",
        "sumout",
        "reuse_decomposition_multiple_solves_jax",
        "scan_split_non_sequence_decomposition_and_solve_jax",
    ],
    exclude=["fusion", "local_split_dims", "scan_reduce_nsteps", *DROP_CHECKS],
)

# For `jaxify`: PyMC's checks give minus infinity, and Ops whose derivative is not that of their value's
# graph, such as `zero_grad` and `xlogy`, stay for JAX to differentiate.
STANDALONE = DEFAULT.including("local_check_parameter_to_ninf_switch", "sumout_inline").excluding(
    "local_view_op", "late_inline_OpFromGraph", "inline_ofg_expansion", "inline_ofg_expansion_xtensor"
)

_TOO_FEW_STEPS = CheckAndRaise(IndexError, "index is out of bounds for the steps of a scan")


class FunctionalLinker(JAXLinker):
    """A linker for which PyTensor rewrites nothing in place, not even inner graphs."""

    required_rewrites = REQUIRED


def rewrite_for_tracing(fgraph: FunctionGraph, rewrites: RewriteDatabaseQuery) -> None:
    Mode(FunctionalLinker(), keeping_triangles(rewrites)).optimizer.rewrite(fgraph)


@graph_rewriter
def _keep_forced_static(fgraph: FunctionGraph) -> None:
    """Turn the tag of a computed variable into a node, since other rewrites drop tags."""
    tagged = [x for x in fgraph.variables if x.owner is not None and is_forced_static(x) and is_array(x)]
    for variable in tagged:
        marked = ForcedStatic()(variable)
        for client, position in list(fgraph.clients[variable]):
            if not isinstance(client.op, ForcedStatic):
                fgraph.change_node_input(client, position, marked, reason="sumout_forced_static")


@node_rewriter([OpFromGraph])
def _inline(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    op: Any = node.op
    return inline_ofg_node(node) if op.is_inline and not has_own_gradient(op) else None


@graph_rewriter
def _lift_diagonals(fgraph: FunctionGraph) -> None:
    """It spares the rest of a product whose diagonal is wanted. Its other work drops checks."""
    if any(isinstance(node.op, ExtractDiag) for node in fgraph.apply_nodes):
        extract_diag_lift_pass.apply(fgraph)


@node_rewriter([Subtensor, AdvancedSubtensor])
def _lift_index(fgraph: FunctionGraph, node: Apply) -> Any:
    """`exp(x)[i]` as `exp(x[i])`, unless no operand would be left to check the index against."""
    indexed = node.inputs[0].type.broadcastable[: len(node.op.idx_list)]
    return None if any(indexed) else local_subtensor_of_batch_dims.transform(fgraph, node)


def _first_index(node: Apply) -> Any:
    """What a read by basic indexing takes from the first axis."""
    if type(node.op) is not Subtensor or not node.op.idx_list:
        return None
    return unflatten_index_variables(node.inputs[1:], node.op.idx_list)[0]


def _rows_from_the_end(index: Any) -> int:
    """How far back a constant index or slice starts, or 0 if it does not count from the end."""
    start = index.start if isinstance(index, slice) else index
    return max(-int(start.data), 0) if isinstance(start, Constant) else 0


def _rows_skipped(node: Apply) -> int | None:
    """The `k` of `x[k:]`, by which a scan hides its initial values."""
    if type(node.op) is Subtensor and node.op.idx_list == (slice(0, None),):
        start = node.inputs[1]
        return int(start.data) if isinstance(start, Constant) and start.data >= 0 else None
    return None


def _depth(trace: Variable) -> int:
    """How many initial values a scan's output starts with."""
    taps = trace.owner.op.info.tap_array
    return -min(taps[trace.index]) if trace.index < len(taps) else 0


@node_rewriter([Subtensor])
def _read_last_steps(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """`trace[k:][-1]` as a checked `trace[-1]`, for which a scan need not keep its other steps."""
    index, steps = _first_index(node), node.inputs[0].owner
    if isinstance(index, slice) or steps is None or (skipped := _rows_skipped(steps)) is None:
        return None
    trace, back = steps.inputs[0], _rows_from_the_end(index)
    if not back or not isinstance(trace.owner_op, Scan):
        return None
    info = trace.owner.op.info
    if trace.index >= len(info.tap_array) or (info.as_while and (back, skipped) != (1, _depth(trace))):
        return None
    buffer = trace.owner.inputs[1 + info.n_seqs + trace.index]
    return [_TOO_FEW_STEPS(node.op(trace, *node.inputs[1:]), buffer.shape[0] >= skipped + back)]


def _has_rows_to_read(fgraph: FunctionGraph, trace: Variable, reader: Apply) -> bool:
    """Whether the scan is sure to reach the rows that PyTensor would keep for this reader."""
    index, skipped = _first_index(reader), _rows_skipped(reader)
    if index is None:
        return True
    later = [] if skipped is None else [client for client, _ in fgraph.clients[reader.outputs[0]]]
    back = max(_rows_from_the_end(_first_index(node)) for node in [reader, *later])
    scan, steps = trace.owner.op, trace.owner.inputs[0]
    if scan.info.as_while:
        return back <= 1 and (skipped == _depth(trace) or (back == 1 and not isinstance(index, slice)))
    return back <= 1 or (steps.data >= back if isinstance(steps, Constant) else _depth(trace) > 0)


@node_rewriter([Scan])
def _shorten_traces(fgraph: FunctionGraph, node: Apply) -> Any:
    """PyTensor's rewrite, which makes up the missing rows if too few steps run."""
    if all(_has_rows_to_read(fgraph, x, reader) for x in node.outputs for reader, _ in fgraph.clients[x]):
        return scan_reduce_trace_rewrite(fgraph, node, backend_supports_output_pre_allocation=False)
    return None


# No mode of PyTensor's asks for these tags.
if "sumout_forced_static" not in optdb:
    optdb.register("sumout_forced_static", _keep_forced_static, position=-100)
    optdb.register("sumout_inline_first", dfs_rewriter(_inline), "sumout_inline", position=-0.01)
    optdb.register("sumout_inline_after_xtensor", dfs_rewriter(_inline), "sumout_inline", position=0.091)
    optdb.register("sumout_last_steps", dfs_rewriter(_read_last_steps), "sumout", position=1.55)
    optdb.register(
        "sumout_traces", dfs_rewriter(_shorten_traces, ignore_newtrees=True), "sumout", position=1.612
    )
    optdb.register("sumout_diagonals", _lift_diagonals, "sumout", position=1.99)
    for _stage in ("canonicalize", "specialize"):
        optdb[_stage].register("sumout_lift_index", _lift_index, "sumout", use_db_name_as_tag=False)
