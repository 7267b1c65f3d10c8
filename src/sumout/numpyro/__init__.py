"""Sum the discrete sites out of a NumPyro model, and get them back afterwards."""

try:
    import numpyro  # noqa: F401
    import tqdm  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"sumout.numpyro needs {error.name}. Install it with: pip install 'sumout[numpyro]'", name=error.name
    ) from error

from sumout.numpyro._model import explain, marginalize
from sumout.numpyro._posterior import log_likelihood, marginals, mode, recover

__all__ = ["explain", "log_likelihood", "marginalize", "marginals", "mode", "recover"]
