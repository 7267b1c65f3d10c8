"""The executor that is written in JAX: for GPUs, meshes and higher derivatives."""
