"""Replay JAX programs with a hook at each primitive."""
