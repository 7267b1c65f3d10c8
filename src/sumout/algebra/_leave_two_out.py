"""The adjoint of a plate's adjoint, made of ordinary terms so that it has adjoints in turn."""

import jax.numpy as jnp
import numpy as np

from sumout._base.arrays import Array, is_known
from sumout.algebra._assembly import Cat
from sumout.algebra._indexing import select
from sumout.algebra._names import Fresh, Sizes
from sumout.algebra._pointwise import expand
from sumout.algebra._semirings import Ring
from sumout.algebra._term import Tensor, Term, as_term

# A product of entries, and the sum of such products with one entry in turn replaced by its weight.
type Dual = tuple[Term, Term]


def leave_two_out(ring: Ring, source: Term, weights: Term, grid: Sizes, segments: Array) -> Term:
    """For each entry: the sum, over the others in its segment, of their weight times all the rest.

    `segments` labels the flat positions along the axes of `grid`.
    """
    if (count := len(segments)) < 2:
        return as_term(ring.semiring.zero)
    xp, row, shape = np if is_known(segments) else jnp, Fresh("row"), tuple(grid.values())
    order = xp.argsort(segments)
    at = {name: Tensor._of(x, [row]) for name, x in zip(grid, xp.unravel_index(order, shape), strict=True)}
    entries = [expand(select(term, at), {row: count}) for term in (source, weights)]
    labels, units = segments[order], (as_term(ring.semiring.one), as_term(ring.semiring.zero))

    def shifted(value: Term, derivative: Term, distance: int) -> Dual:
        """What lies at this distance within the segment. The units stand past its ends."""
        wanted = np.arange(count) + distance
        inside = (wanted >= 0) & (wanted < count) & (labels[wanted % count] == labels)
        index: dict[str, Tensor] = {row: Tensor._of(xp.where(inside, wanted, count), [row])}
        return select(Cat(row, [value, units[0]]), index), select(Cat(row, [derivative, units[1]]), index)

    def times(left: Dual, right: Dual) -> Dual:
        plus, by = ring.sum_op, ring.prod_op
        return by(left[0], right[0]), plus(by(left[0], right[1]), by(left[1], right[0]))

    def all_on_one_side(direction: int) -> Dual:
        product, reach = shifted(entries[0], entries[1], direction), 1
        while reach < count - 1:
            product, reach = times(product, shifted(*product, direction * reach)), 2 * reach
        return product

    result = times(all_on_one_side(1), all_on_one_side(-1))[1]
    return select(result, {row: Tensor._of(xp.argsort(order).reshape(shape), list(grid))})
