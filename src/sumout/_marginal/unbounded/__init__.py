"""Unbounded variables: the windows that they are summed within, and the check of those at each point."""
