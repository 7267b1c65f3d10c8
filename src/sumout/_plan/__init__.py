"""The order of elimination and its tree, from scopes and sizes alone."""
