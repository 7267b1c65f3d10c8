"""A log density with its discrete variables summed out: its arguments, analysis and queries."""
