"""Sum the discrete sites out of a NumPyro model, and get them back afterwards."""

try:
    import numpyro as _numpyro  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("`sumout.numpyro` needs NumPyro: run `pip install 'sumout[numpyro]'`.") from error

from sumout.numpyro._model import explain, marginalize
from sumout.numpyro._posterior import log_likelihood, marginals, mode, recover

__all__ = ["explain", "log_likelihood", "marginalize", "marginals", "mode", "recover"]
