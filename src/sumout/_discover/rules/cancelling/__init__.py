"""Totals that pass through functions that cancel, and so are still Sums."""
