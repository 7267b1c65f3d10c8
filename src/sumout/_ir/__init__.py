"""JAX's equation formats, and programs as flat lists of steps."""
