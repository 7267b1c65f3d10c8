"""`check_transforms` on `jaxify` and on the algebra."""

import numpy as np
import pytensor
import pytensor.tensor as pt

from sumout import algebra
from sumout.algebra import ops
from sumout.pytensor import jaxify
from sumout.testing import check_transforms

RNG = np.random.default_rng(0)


def test_jaxify():
    a, x, index = pt.matrix("a"), pt.vector("x"), pt.lvector("index")
    solved = pt.linalg.solve(a @ a.T + pt.eye(3), x, assume_a="pos")
    walked = pytensor.scan(lambda v, c: pt.tanh(c + v), [solved], [pt.zeros(())], return_updates=False)
    inputs, outputs = [a, x, index], [pt.special.log_softmax(walked)[index], pt.gammaln(x**2).sum()]
    reference = pytensor.function(inputs, outputs, mode="FAST_COMPILE")
    args = RNG.normal(size=(3, 3)), RNG.normal(size=3), np.array([2, 0])
    # A graph fixes its own dtypes, so float32 inputs are meant to give float64.
    check_transforms(jaxify(inputs, outputs), *args, reference=reference, skip="promotion")


def test_the_algebra():
    ring = ops.logaddexp, ops.add

    def posterior(start, steps):
        first, trans = algebra.Tensor(start, ("a",)), algebra.Tensor(steps, ("t", "a", "b"))
        chain = algebra.markov_product(*ring, trans, "t", {"a": "b"})
        total = algebra.sum_product(*ring, [first, chain], {"a", "b"})
        return total.evaluate(), algebra.marginals(*ring, total)[trans].evaluate("t", "a", "b")

    steps = RNG.normal(size=(4, 2, 2))
    steps[1, 0, 1] = -np.inf
    check_transforms(posterior, RNG.normal(size=2), steps)
