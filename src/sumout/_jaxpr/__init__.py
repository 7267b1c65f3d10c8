"""The only code that knows JAX's equation formats."""
