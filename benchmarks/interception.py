"""Time an identity callback, `find_nan` on a long scan, and a warm call of `sumout.jit`.

Run `python benchmarks/interception.py`. It needs the `bench` extra. Times are processor time over all
threads, which other work on the machine disturbs less than it does the clock.
"""

import equinox
import jax
import jax.numpy as jnp
from jax import lax
from timing import CPU, least_seconds, timed

import sumout


def running_total(xs):
    return lax.scan(lambda total, x: (total + jnp.log(x), None), 0.0, xs)[0]


def recurrent(xs):
    def step(h, x):
        h = jnp.tanh(h @ jnp.full((32, 32), 0.02) + jnp.sqrt(x))
        return h, jax.nn.logsumexp(h)

    return lax.scan(step, jnp.zeros(32), xs)[1].sum()


def identity_callback():
    xs = jnp.ones((10_000, 32))
    watched = sumout.callback_transform(recurrent, lambda primitive, v, p: primitive.bind(*v, **p))
    plain, watched = jax.jit(recurrent), jax.jit(watched)
    seconds = least_seconds([lambda: plain(xs), lambda: watched(xs)], clock=CPU)
    print(f"recurrent net under jit: {1e3 * seconds[0]:.2f} ms, intercepted {1e3 * seconds[1]:.2f} ms")


def long_scans():
    for name, fun, shape in [
        ("running total", running_total, (10_000,)),
        ("recurrent net", recurrent, (10_000, 32)),
        ("its gradient", jax.grad(recurrent), (10_000, 32)),
    ]:
        xs, seconds = jnp.ones(shape).at[9_000].set(-1.0), []
        for _ in range(3):
            jax.clear_caches()
            origin, elapsed = timed(lambda fun=fun, xs=xs: sumout.find_nan(fun)(xs), CPU)
            seconds.append(elapsed)
        print(f"find_nan, {name}: step {origin.iteration[0]} in {min(seconds):.2f} s with compilation")


def warm_calls():
    x = jnp.arange(6.0)
    layers = [{"w": x + i, "b": x - i} for i in range(50)]
    for name, fun, args in [
        ("one array", lambda x: 2 * x, (x,)),
        (
            "array, size, number, string",
            lambda x, n, s, how: getattr(jnp, how)(s * x[:n]),
            (x, 2, 0.5, "sum"),
        ),
        ("100 arrays and a size", lambda layers, n: sum(p["w"] @ p["b"] for p in layers[:n]), (layers, 3)),
    ]:
        wrapped = [sumout.jit(fun), equinox.filter_jit(fun)]
        calls = [lambda f=f, args=args: f(*args) for f in wrapped]
        ours, theirs = least_seconds(calls, clock=CPU, waits=False)
        print(f"warm call, {name}: sumout.jit {1e6 * ours:.0f} us, filter_jit {1e6 * theirs:.0f} us")


if __name__ == "__main__":
    identity_callback()
    long_scans()
    warm_calls()
