"""The stages of `sample`: its options, the density for NUTS, the run, and the trace."""
