"""Factor graph in; a plan in NumPy and sweeps in JAX. Knows nothing of jaxprs."""
