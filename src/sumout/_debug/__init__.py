"""Interception of primitives, the search for NaNs, and `jit`."""
