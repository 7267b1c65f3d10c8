"""Compare the linker with PyTensor's Python backend."""

import contextlib
import io

import numpy as np
import pytensor
import scipy.sparse
from pytensor.compile.mode import Mode

import sumout.pytensor

REFERENCE = Mode(linker="py", optimizer=None)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def positive_definite(n):
    return normal(n, n) @ normal(n, n).T + n * np.eye(n)


def scan(*arguments, **options):
    return pytensor.scan(*arguments, return_updates=False, **options)


def compiled(inputs, outputs, mode="SUMOUT", **options):
    return pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore", **options)


def explained(function):
    with contextlib.redirect_stdout(io.StringIO()):
        return sumout.pytensor.explain(function)


def assert_same(found, expected, rtol=None):
    found, expected = (x.toarray() if scipy.sparse.issparse(x) else np.asarray(x) for x in (found, expected))
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "fc":
        eps = np.finfo(expected.dtype).eps
        np.testing.assert_allclose(found, expected, rtol=rtol or eps**0.6, atol=100 * eps)
    else:
        np.testing.assert_array_equal(found, expected)


def assert_agrees(inputs, outputs, *calls, in_jax=True, mode="SUMOUT", any_error=False):
    """Each call gives the same values and dtypes, or raises the same kind of error.

    `any_error` is for graphs that can fail in several places, in no fixed order.
    """
    outputs = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    reference, function = compiled(inputs, outputs, REFERENCE), compiled(inputs, outputs, mode)
    for arguments in calls:
        try:
            with np.errstate(all="ignore"):
                expected = reference(*arguments)
        except Exception as error:
            np.testing.assert_raises(
                (ValueError, IndexError, AssertionError) if any_error else type(error), function, *arguments
            )
        else:
            for found, wanted in zip(function(*arguments), expected, strict=True):
                assert_same(found, wanted)
    if in_jax is not None:
        report = explained(function)
        assert bool(report.host_ops) != in_jax, report
    return function
