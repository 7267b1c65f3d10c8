"""Barren variables: those that no term but their own reads. Each sums to one, so it is left out of the sum.

That holds only where its parameters are valid. Whatever cannot be proved of them stays behind as a guard,
which is a term like any other: a variable that a guard reads is not barren.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping


def find_barren[T: Hashable](
    candidates: Iterable[T],
    reads: Mapping[T, Collection[T]],
    guard_reads: Callable[[T], Collection[T] | None],
) -> set[T]:
    """The largest set of the candidates that no other term, and no guard, reads.

    `reads` has the variables that each term reads. `guard_reads(variable)` gives those that its guard reads,
    or None if it need not sum to one. It is asked only of variables that may still be barren.
    """
    barren = dict.fromkeys(candidates)

    def keep(needed: Iterable[T]) -> None:
        pending = list(needed)
        while pending:
            if (variable := pending.pop()) in barren:
                del barren[variable]
                pending += reads[variable]

    keep(x for term, read in reads.items() if term not in barren for x in read)
    for variable in reversed(list(barren)):
        if variable in barren:
            read = guard_reads(variable)
            keep([variable] if read is None else read)
    return set(barren)
