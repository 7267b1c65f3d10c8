"""Replace or watch the primitives of any JAX function: `rewrite`, `find_by_value` and `find_nan`."""
