"""Sum the discrete sites out of a NumPyro model, and get them back afterwards."""

from sumout._base.extras import needs_extra

with needs_extra("numpyro"):
    from sumout.numpyro._model import explain, marginalize
    from sumout.numpyro._posterior import filtered, log_likelihood, marginals, mode, recover
    from sumout.numpyro._sample import sample

__all__ = ["explain", "filtered", "log_likelihood", "marginalize", "marginals", "mode", "recover", "sample"]
