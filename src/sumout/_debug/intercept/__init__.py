"""Run any JAX program with a hand on each of its primitives."""
