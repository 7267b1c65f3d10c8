"""Which of PyTensor's rewrites run before a graph goes to JAX."""

from pytensor.compile.mode import Mode
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.link.jax.linker import JAXLinker

REQUIRED = ("minimum_compile", "lazy_ifelse")

# The rewrites tagged "jax" are picked by name: the others mask the wrong axis of a matrix, or
# insert Ops that only the stock dispatch can run.
DEFAULT = RewriteDatabaseQuery(
    include=[
        "fast_run",
        "scan_save_mem_no_prealloc",
        "reuse_decomposition_multiple_solves_jax",
        "scan_split_non_sequence_decomposition_and_solve_jax",
    ],
    exclude=["fusion"],
)

# For `jaxify`: PyMC's checks give minus infinity, and Ops such as `zero_grad` stay for JAX to differentiate.
STANDALONE = DEFAULT.including("local_check_parameter_to_ninf_switch").excluding("local_view_op")


class FunctionalLinker(JAXLinker):
    """A linker for which PyTensor rewrites nothing in place, not even inner graphs."""

    required_rewrites = REQUIRED


def rewrite_for_tracing(fgraph: FunctionGraph, rewrites: RewriteDatabaseQuery) -> None:
    Mode(FunctionalLinker(), rewrites).optimizer.rewrite(fgraph)
