"""Brute force: expressions unrolled into scalars that carry their derivatives, in plain Python."""

import functools
import itertools
import math
import operator
from typing import NamedTuple

import numpy as np

from sumout import algebra
from sumout.algebra import Tensor, ops


class Ring(NamedTuple):
    sum_op: object
    prod_op: object
    plus: object
    times: object
    zero: float
    one: float
    encode: object  # From weights that are not negative.


def log(weights):
    with np.errstate(divide="ignore"):
        return np.log(weights)


RINGS = {
    "real": Ring(ops.add, ops.mul, operator.add, operator.mul, 0.0, 1.0, lambda w: w),
    "log": Ring(ops.logaddexp, ops.add, np.logaddexp, operator.add, -math.inf, 0.0, log),
    "max": Ring(ops.max, ops.add, max, operator.add, -math.inf, 0.0, log),
    "min": Ring(ops.min, ops.add, min, operator.add, math.inf, 0.0, lambda w: -log(w)),
    "max_mul": Ring(ops.max, ops.mul, max, operator.mul, 0.0, 1.0, lambda w: w),
    "boolean": Ring(ops.or_, ops.and_, operator.or_, operator.and_, False, True, lambda w: w > 0),
}


def weights(rng, shape, zeros=0.2):
    return np.asarray(rng.uniform(0.5, 1.5, shape) * (rng.random(shape) >= zeros))


def assignments(sizes):
    return [dict(zip(sizes, at, strict=True)) for at in itertools.product(*map(range, sizes.values()))]


class Node:
    """A term beside its scalar definition. A scalar is a value, and derivatives by (node, position)."""

    def __init__(self, ring, term, sizes, scalar, below=()):
        self.ring, self.term, self.sizes, self.scalar = ring, term, dict(sizes), scalar
        self.nodes = list(dict.fromkeys([*(node for other in below for node in other.nodes), self]))
        self.known, self.summed = {}, []

    def at(self, where):
        position = tuple(where[name] for name in self.sizes)
        if position not in self.known:
            value, slopes = self.scalar({name: where[name] for name in self.sizes})
            self.known[position] = value, {**slopes, (self, position): self.ring.one}
        return self.known[position]

    def value(self):
        return np.reshape([self.at(at)[0] for at in assignments(self.sizes)], tuple(self.sizes.values()))

    def adjoint(self, node):
        """Its names and array. A name that the node and the root share is the node's axis."""
        kept = {name: size for name, size in self.sizes.items() if name not in node.sizes}
        result = np.full((*node.sizes.values(), *kept.values()), self.ring.zero)
        for at in assignments(self.sizes):
            for (other, position), slope in self.at(at)[1].items():
                if other is node:
                    index = (*position, *(at[name] for name in kept))
                    result[index] = self.ring.plus(result[index], slope)
        return (*node.sizes, *kept), result


def total(ring, scalars):
    value, slopes = ring.zero, {}
    for term, more in scalars:
        value = ring.plus(value, term)
        for key, slope in more.items():
            slopes[key] = ring.plus(slopes.get(key, ring.zero), slope)
    return value, slopes


def product(ring, scalars):
    def times(left, right):
        scaled = (
            (ring.zero, {key: ring.times(slope, b[0]) for key, slope in a[1].items()})
            for a, b in [(left, right), (right, left)]
        )
        return ring.times(left[0], right[0]), total(ring, scaled)[1]

    return functools.reduce(times, scalars, (ring.one, {}))


def leaf(ring, data, sizes):
    return Node(ring, Tensor(data, tuple(sizes)), sizes, lambda at: (data[tuple(at.values())].item(), {}))


def _fold(ring, op):
    return functools.partial(total if op is ring.sum_op else product, ring)


def combined(op, a, b):
    scalar = lambda at: _fold(a.ring, op)([a.at(at), b.at(at)])
    return Node(a.ring, op(a.term, b.term), a.sizes | b.sizes, scalar, [a, b])


def reduced(op, a, names):
    over, rest = {n: a.sizes[n] for n in names}, {n: k for n, k in a.sizes.items() if n not in names}
    scalar = lambda at: _fold(a.ring, op)([a.at(at | inner) for inner in assignments(over)])
    node = Node(a.ring, a.term.reduce(op, names), rest, scalar, [a])
    node.summed = [(name, a) for name in names if op is a.ring.sum_op]
    return node


def substituted(a, indices):
    """An index tensor is given as (array, names)."""
    sizes, readers = {}, {}
    for name, size in a.sizes.items():
        index = indices.get(name, name)
        if isinstance(index, str):
            index = (np.arange(size), (index,))
        elif isinstance(index, slice):
            index = (np.arange(size)[index], (name,))
        elif isinstance(index, int):
            index = (np.arange(size)[index], ())
        readers[name] = index
        for new, n in zip(index[1], index[0].shape, strict=True):
            if sizes.setdefault(new, n) != n:
                return None
    scalar = lambda at: a.at({n: int(x[tuple(at[k] for k in names)]) for n, (x, names) in readers.items()})
    term = a.term(**{name: Tensor(*i) if isinstance(i, tuple) else i for name, i in indices.items()})
    return Node(a.ring, term, sizes, scalar, [a])


def joined(name, parts):
    """`cat` if the parts have the name, and `stack` if not."""
    places = [(part, i) for part in parts for i in range(part.sizes.get(name, 1))]
    scalar = lambda at: places[at[name]][0].at(at | {name: places[at[name]][1]})
    term = (algebra.cat if name in parts[0].sizes else algebra.stack)(name, [part.term for part in parts])
    sizes = {n: k for part in parts for n, k in part.sizes.items()} | {name: len(places)}
    return Node(parts[0].ring, term, sizes, scalar, parts)


def scattered(op, a, name, index, names, size):
    over = dict(zip(names, index.shape, strict=True))

    def scalar(at):
        hits = [inner for inner in assignments(over) if index[tuple(inner.values())] == at[name]]
        return _fold(a.ring, op)([a.at(at | inner) for inner in hits])

    sizes = {n: k for n, k in a.sizes.items() if n not in over} | {name: size}
    return Node(a.ring, algebra.scatter(op, a.term, name, Tensor(index, names), size), sizes, scalar, [a])


def chained(a, time, step):
    ring, states = a.ring, list(itertools.product(*(range(a.sizes[name]) for name in step)))

    def scalar(at):
        first, last = tuple(at[name] for name in step), tuple(at[name] for name in step.values())
        paths = [(first, *rest) for rest in itertools.product(states, repeat=a.sizes[time])]
        read = lambda t, old, new: a.at(
            at | {time: t} | dict(zip([*step, *step.values()], old + new, strict=True))
        )
        steps = lambda path: [read(t, *pair) for t, pair in enumerate(itertools.pairwise(path))]
        return total(ring, [product(ring, steps(path)) for path in paths if path[-1] == last])

    term = algebra.markov_product(ring.sum_op, ring.prod_op, a.term, time, step)
    return Node(ring, term, {n: k for n, k in a.sizes.items() if n != time}, scalar, [a])


def rebuilt(term, leaves):
    """The same expression on other leaves."""
    return term._with_operands([rebuilt(t, leaves) for t in term.operands]) if term.operands else leaves[term]
