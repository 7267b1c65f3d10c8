"""Run an elimination tree on the values of its factors."""
