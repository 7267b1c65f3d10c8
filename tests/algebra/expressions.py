"""A Hypothesis strategy for expressions with every kind of term, shared subterms and reused names."""

import math

import numpy as np
from hypothesis import strategies as st

from tests.algebra import reference

SIZES = {"a": 2, "b": 2, "c": 2, "i": 3, "j": 3, "u": 1}
KINDS = ["product"] * 3 + ["sum", "reduce", "plate", "substitute", "substitute", "cat", "stack", "scatter"]
KINDS += ["chain"]
MAX_ENTRIES = 72


class Builder:
    """Hypothesis picks the kinds of term, which is what it can shrink; a seed picks the rest."""

    def __init__(self, ring, seed):
        self.ring, self.rng, self.pool = ring, np.random.default_rng(seed), []

    def pick(self, items):
        return list(items)[self.rng.integers(len(items))]

    def some(self, names, least=0, most=3):
        count = self.rng.integers(min(least, len(names)), min(most, len(names)) + 1)
        return [str(name) for name in self.rng.permutation(list(names))[:count]]

    def leaf(self, sizes):
        data = np.asarray(self.ring.encode(reference.weights(self.rng, tuple(sizes.values()))))
        return reference.leaf(self.ring, data, sizes)

    def partner(self, a):
        """An earlier node that fits beside `a`, or a new leaf."""
        fits = [b for b in self.pool if all(a.sizes.get(n, k) == k for n, k in b.sizes.items())]
        if fits and self.rng.random() < 0.4:
            return self.pick(fits)
        return self.leaf({name: a.sizes.get(name, SIZES[name]) for name in self.some(SIZES, most=2)})

    def index(self, a, size):
        names = tuple(self.some(SIZES, most=2))
        return self.rng.integers(size, size=[a.sizes.get(name, SIZES[name]) for name in names]), names

    def product(self, a):
        return reference.combined(self.ring.prod_op, a, self.partner(a))

    def sum(self, a):
        return reference.combined(self.ring.sum_op, self.partner(a), a)

    def reduce(self, a):
        return a.sizes and reference.reduced(self.ring.sum_op, a, self.some(a.sizes, 1))

    def plate(self, a):
        return a.sizes and reference.reduced(self.ring.prod_op, a, self.some(a.sizes, 1, 2))

    def substitute(self, a):
        indices = {}
        for name in self.some(a.sizes, 1):
            size = a.sizes[name]
            options = [self.pick([slice(1, None), slice(None, None, -1), slice(None, None, 2)])]
            options += [new for new in SIZES if SIZES[new] == size and new != name]
            if size:
                options += [int(self.rng.integers(-size, size)), self.index(a, size)]
            indices[name] = self.pick(options)
        return indices and reference.substituted(a, indices)

    def cat(self, a):
        if a.sizes:
            name = self.pick(a.sizes)
            other = self.leaf({n: a.sizes[n] for n in self.some(a.sizes)} | {name: int(self.rng.integers(3))})
            return reference.joined(name, self.pick([[a, other], [other, a, a]]))

    def stack(self, a):
        other = self.partner(a)
        free = [name for name in SIZES if name not in a.sizes | other.sizes]
        return free and reference.joined(self.pick(free), [a, other])

    def scatter(self, a):
        index, names = self.index(a, 3)
        free = [name for name in SIZES if name in names or name not in a.sizes]
        op = self.pick([self.ring.sum_op, self.ring.prod_op])
        return free and reference.scattered(op, a, self.pick(free), index, names, 3)

    def chain(self, a):
        sizes = {"i": 3, "a": 2, "b": 2}
        if any(a.sizes.get(name, size) != size for name, size in sizes.items()):
            return None
        node = reference.chained(reference.combined(self.ring.prod_op, a, self.leaf(sizes)), "i", {"a": "b"})
        for _ in range(self.rng.integers(3)):
            node = self.product(node)
        closed = self.pick([[], ["a"], ["b"], ["a", "b"], ["a", "b"]])
        return reference.reduced(self.ring.sum_op, node, closed) if closed else node


def build(ring, kinds, seed, closed):
    builder = Builder(ring, seed)
    root = builder.leaf({name: SIZES[name] for name in builder.some(SIZES, 1)})
    for kind in kinds:
        builder.pool.append(root)
        node = getattr(builder, kind)(root)
        if node and math.prod(node.sizes.values()) <= MAX_ENTRIES:
            root = node
    return reference.reduced(ring.sum_op, root, list(root.sizes)) if closed and root.sizes else root


def expressions(ring, closed=None, without=()):
    kinds = st.lists(st.sampled_from([kind for kind in KINDS if kind not in without]), min_size=4, max_size=8)
    closing = st.booleans() if closed is None else st.just(closed)
    return st.builds(build, st.just(ring), kinds, st.integers(0, 10**6), closing)
