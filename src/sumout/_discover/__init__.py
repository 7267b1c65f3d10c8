"""From a traced log density to a factor graph."""
