"""Lazy terms with named axes, their adjoints in any semiring, and decoding."""

from sumout.algebra import ops
from sumout.algebra._adjoint import AdjointTape, adjoint, forward_backward
from sumout.algebra._assembly import cat, scatter, stack
from sumout.algebra._decode import argmax, sample
from sumout.algebra._marginals import marginals
from sumout.algebra._markov import markov_product
from sumout.algebra._plates import sum_product
from sumout.algebra._rules import register_rule
from sumout.algebra._semirings import register_semiring
from sumout.algebra._term import Op, Tensor, Term

__all__ = [
    "AdjointTape",
    "Op",
    "Tensor",
    "Term",
    "adjoint",
    "argmax",
    "cat",
    "forward_backward",
    "marginals",
    "markov_product",
    "ops",
    "register_rule",
    "register_semiring",
    "sample",
    "scatter",
    "stack",
    "sum_product",
]
