"""`jit` with the static arguments inferred."""
