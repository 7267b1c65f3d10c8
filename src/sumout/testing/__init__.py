"""Check that a function survives JAX's transforms."""

from sumout.testing._check import CHECKS, check_transforms

__all__ = ["CHECKS", "check_transforms"]
