"""Sum the discrete variables out of a PyMC model, sample it, and get them back."""

try:
    import pymc  # noqa: F401
    import tqdm  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"sumout.pymc needs {error.name}. Install it with: pip install 'sumout[pymc]'", name=error.name
    ) from error

from sumout.pymc._model import marginalize
from sumout.pymc._posterior import log_likelihood, marginals, mode, recover
from sumout.pymc._sample import sample

__all__ = ["log_likelihood", "marginalize", "marginals", "mode", "recover", "sample"]
