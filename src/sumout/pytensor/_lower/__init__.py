"""Lowering: copy a graph into a form with fixed shapes and element-wise checks, which JAX can trace."""
