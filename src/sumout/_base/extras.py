"""Say which extra to install when one of its packages is missing."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or extra).partition(".")[0]
        raise ModuleNotFoundError(
            f'sumout.{extra} needs {package}. In a clone of sumout, run: pip install ".[{extra}]"',
            name=package,
        ) from error
