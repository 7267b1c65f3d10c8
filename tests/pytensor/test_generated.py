"""Random graphs, on random arguments, against the Python backend."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from hypothesis import given, settings
from hypothesis import strategies as st
from pytensor.compile.mode import get_mode
from pytensor.raise_op import Assert

from tests.pytensor.support import REFERENCE, assert_agrees, compiled, scan

# Each takes two vectors and an integer scalar to a vector. Many fail for some arguments, as they should.
STEPS = [
    lambda x, y, n: x + y,
    lambda x, y, n: x * y.sum(),
    lambda x, y, n: pt.maximum(x, n) // 2,
    lambda x, y, n: x % (abs(n) + 1),
    lambda x, y, n: pt.where(x > n, x, y.max()),
    lambda x, y, n: pt.cumsum(x),
    lambda x, y, n: pt.sort(x)[::-1],
    lambda x, y, n: pt.concatenate([x, y]),
    lambda x, y, n: pt.outer(x, y).sum(0),
    lambda x, y, n: x.astype("int16"),
    lambda x, y, n: x.astype("float32") / 4,
    lambda x, y, n: x[n:],
    lambda x, y, n: x[n : n + 2],
    lambda x, y, n: x[n : n + 2].inc(1),
    lambda x, y, n: x[: y.shape[0] - n].set(7),
    lambda x, y, n: x[n].set(3),
    lambda x, y, n: x[y.astype("int64")],
    lambda x, y, n: x[y.astype("int64") // 2].inc(1),
    lambda x, y, n: x[x > n],
    lambda x, y, n: x[x > n].set(0),
    lambda x, y, n: x + y[y < n].sum(),
    lambda x, y, n: pt.nonzero(x)[0],
    lambda x, y, n: pt.unique(x),
    lambda x, y, n: pt.arange(n, x.shape[0]),
    lambda x, y, n: pt.alloc(x.sum(), (y > 0).sum()),
    lambda x, y, n: pt.repeat(x, abs(n)),
    lambda x, y, n: x.reshape((abs(n) + 1, -1)).T.ravel(),
    lambda x, y, n: Assert("too large")(x, (y < 4).all()),
    lambda x, y, n: pytensor.ifelse(y.sum() > n, x[1:], x),
    lambda x, y, n: scan(lambda u, h: h / 2 + u, [pt.concatenate([x, [1]])], [n.astype("float64")]),
]

# Whole numbers keep comparisons and casts clear of rounding.
vectors = st.lists(st.integers(-3, 4), max_size=5)
programs = st.lists(
    st.tuples(st.sampled_from(STEPS), st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=5
)
calls = st.lists(st.tuples(vectors, vectors, st.integers(-2, 3)), min_size=1, max_size=2)
dtypes = st.sampled_from(["float64", "float32", "int8", "int64"])


def succeeds(function, arguments):
    try:
        function(*arguments)
    except Exception:
        return False
    return True


@settings(max_examples=60)
@given(programs, calls, dtypes, dtypes, st.booleans())
def test_generated_graph(program, calls, first, second, rewritten):
    inputs = x, y, n = [pt.vector("x", dtype=first), pt.vector("y", dtype=second), pt.lscalar("n")]
    made = [x, y, x]
    for step, left, right in program:
        made.append(step(made[-left], made[-right], n))
    calls = [(np.array(p, first), np.array(q, second), r) for p, q, r in calls]
    if rewritten:  # PyTensor's rewrites may remove an error, in any mode.
        reference = compiled(inputs, made[3:], REFERENCE)
        calls = [arguments for arguments in calls if succeeds(reference, arguments)]
    mode = "SUMOUT" if rewritten else get_mode("SUMOUT").clone(optimizer=None)
    assert_agrees(inputs, made[3:], *calls, in_jax=None, mode=mode, any_error=True)
