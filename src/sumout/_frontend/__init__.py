"""What the PyMC and NumPyro front ends share."""
