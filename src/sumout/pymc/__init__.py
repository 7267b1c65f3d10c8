"""Sum the discrete variables out of a PyMC model, sample it, and get them back."""

from sumout._base.extras import needs_extra

with needs_extra("pymc"):
    from sumout.pymc._model import explain, marginalize
    from sumout.pymc._posterior import filtered, log_likelihood, marginals, mode, recover
    from sumout.pymc._sample import sample

__all__ = ["explain", "filtered", "log_likelihood", "marginalize", "marginals", "mode", "recover", "sample"]
