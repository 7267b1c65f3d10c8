"""`mode="SUMOUT"`: cut a graph into stages, compile each with JAX, and run them on NumPy values."""
