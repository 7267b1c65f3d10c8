"""What to add to a refusal when the front end, and not the user, chose the values to sum over."""

import contextlib
from collections.abc import Iterator, Mapping

from sumout._graph.support import Discrete
from sumout.errors import IntractableError


@contextlib.contextmanager
def advice_on_supports(inferred: Mapping[str, Discrete]) -> Iterator[None]:
    """`inferred` has the supports that were found from bounds that vary, and so may be too wide."""
    try:
        yield
    except IntractableError as error:
        if inferred:
            name, widest = max(inferred.items(), key=lambda item: item[1].size)
            error.add_note(
                f"From its bounds, `{name}` is summed over {widest.low} to {widest.low + widest.size - 1}. "
                f"If it can take fewer values, pass `support={{{name!r}: range(...)}}`."
            )
        raise
