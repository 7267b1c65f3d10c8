"""Things that people check, each in a sound and a broken version."""

import math

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from sumout import dtypes
from sumout.testing import check_transforms
from tests.testing.test_report import failed_checks

pytestmark = pytest.mark.usefixtures("float32")

RNG = np.random.default_rng(0)
KEY = jax.random.key(0)
X, TABLE, IDS = RNG.normal(size=(4, 3)), RNG.normal(size=(4, 3)), np.array([0, 3, 3, 1])


def assert_fails(name, fun, *args, **kwargs):
    assert failed_checks(fun, *args, only=name, **kwargs) == [name]


def haiku_model(drop):
    def net(x):
        h = hk.BatchNorm(True, True, 0.9)(hk.Linear(2)(x), is_training=True)
        return drop(h)

    model = hk.transform_with_state(net)
    return model.apply, *model.init(KEY, jnp.asarray(X)), KEY, X


def test_a_haiku_module_with_state_and_keys():
    check_transforms(*haiku_model(lambda h: hk.dropout(hk.next_rng_key(), 0.3, h)))
    keys = hk.PRNGSequence(0)
    assert_fails("repeat", *haiku_model(lambda h: hk.dropout(next(keys), 0.5, h)))


def test_an_embedding():
    by_index = lambda table, ids: table[dtypes.require_integer(ids)]
    by_one_hot = lambda table, ids: jax.nn.one_hot(ids, len(table), dtype=table.dtype) @ table
    for embed in (by_index, by_one_hot):
        check_transforms(embed, TABLE, IDS, reference=lambda table, ids: table[ids], batched="ids")
    assert_fails("promotion", lambda table, ids: jax.nn.one_hot(ids, 4) @ table, TABLE, IDS)
    assert_fails("jit", lambda table, ids: np.asarray(table)[ids], TABLE, IDS)


def test_per_type_and_pairwise_parameters():
    def energy(sigma, epsilon, types):
        return (sigma[types][..., None] + sigma[types][..., None, :]) * epsilon[
            types[..., None], types[..., None, :]
        ]

    def by_loops(sigma, epsilon, types):
        return [[(sigma[a] + sigma[b]) * epsilon[a, b] for b in types] for a in types]

    args = (X[:, 0], X @ TABLE.T, IDS)
    check_transforms(energy, *args, reference=by_loops, batched="types")
    assert_fails("reference", lambda s, e, t: energy(s, e.T, t), *args, reference=by_loops)
    assert_fails("batched", lambda s, e, t: e[t[:, None], t], *args, batched="t")


def test_binning():
    x, edges = np.arange(8) / 4, np.array([0.5, 1.0, 1.6])
    counts = lambda x, edges: jnp.bincount(jnp.digitize(x, edges), length=4)
    check_transforms(counts, x, edges, reference=lambda x, e: np.bincount(np.digitize(x, e)))
    assert_fails("jit", lambda x, edges: jnp.bincount(jnp.digitize(x, edges)), x, edges)
    assert_fails("reference", lambda x, e: jnp.digitize(x, e, right=True), x, edges, reference=np.digitize)


def test_grid_interpolation():
    def interpolate(values, x, hold=lambda weight: weight):
        cell = jnp.clip(x.astype(jnp.int32), 0, len(values) - 2)
        weight = hold(x - cell)
        return (1 - weight) * values[cell] + weight * values[cell + 1]

    args = (X[:, 0], np.array([0, 1, 1.5, 3]))
    check_transforms(interpolate, *args, reference=lambda v, x: np.interp(x, np.arange(4), v))
    assert_fails("finite_differences", interpolate, *args, hold=lax.stop_gradient)


def test_normalising_a_pytree():
    def normalise(tree, norm=jnp.linalg.norm):
        size = norm(jnp.concatenate([tree["w"].ravel(), tree["z"]]))
        return dtypes.map_inexact(lambda x: x / size, tree)

    tree = {"w": X, "z": X[0] + 1j, "step": np.array(3), "key": KEY}
    check_transforms(normalise, tree)
    naive = lambda v: jnp.sqrt(jnp.sum(jnp.abs(v) ** 2))
    assert_fails("precision", normalise, tree | {"w": X * 1e25}, norm=naive)


def test_multinomial_draws():
    def draw(key, p):
        return jax.nn.one_hot(jax.random.categorical(key, jnp.log(p), shape=(9,)), 3, dtype=int).sum(0)

    p = np.array([0.2, 0.3, 0.5])
    check_transforms(draw, KEY, p)
    assert_fails("repeat", lambda key, p: draw(jax.random.key(RNG.integers(1000)), p), KEY, p)


def test_complex_truncated_normal_draws():
    def draw(key, scale, dtype=None):
        radius, angle = jax.random.uniform(key, (2, 3), dtype or scale.dtype)
        return scale * jnp.sqrt(-jnp.log1p(radius * math.expm1(-4))) * jnp.exp(2j * math.pi * angle)

    check_transforms(draw, KEY, np.array(0.5))
    assert_fails("promotion", draw, KEY, np.array(0.5), dtype=float)


def test_bit_rotation_and_bitcasts():
    words = np.array([1, 2**31, 0xDEADBEEF], np.uint32)
    by_numpy = lambda x: (x << 5) | (x >> 27)
    check_transforms(lambda x: lax.shift_left(x, np.uint32(5)) | (x >> 27), words, reference=by_numpy)
    assert_fails(
        "reference", lambda x: (x << 5) | (x.view(jnp.int32) >> 27).view(x.dtype), words, reference=by_numpy
    )
    negate = lambda x: (x.view(jnp.uint32) ^ np.uint32(2**31)).view(x.dtype)
    check_transforms(negate, X, reference=np.negative)
    check_transforms(lambda x: x.view(jnp.uint32), X, reference=lambda x: x.view(np.uint32))


def double_double_sum(xs, error=lambda a, b, s: (a - (s - (s - a))) + (b - (s - a))):
    def add(total, x):
        high = total[0] + x
        return (high, total[1] + error(total[0], x, high)), None

    return lax.scan(add, (jnp.zeros_like(xs[0]),) * 2, xs)[0]


def test_compensated_sums():
    xs = np.array([1e8, 1, -1e8, 0.3])
    check_transforms(double_double_sum, xs, skip=("remat", "vmap"))
    check_transforms(
        lambda xs: sum(double_double_sum(xs)), xs, reference=math.fsum, only=("precision", "reference")
    )
    forgetful = lambda xs: sum(double_double_sum(xs, lambda a, b, s: (a + b) - s))
    assert_fails("precision", forgetful, xs)
    assert_fails("reference", forgetful, xs, reference=math.fsum)


def test_batched_qr():
    def positive_qr(a):
        q, r = jnp.linalg.qr(a)
        signs = jnp.sign(jnp.diagonal(r, axis1=-2, axis2=-1))
        return q * signs[..., None, :], r * signs[..., None]

    check_transforms(positive_qr, X, reference=np.linalg.qr, up_to_sign=True, batched=True)
    assert_fails("reference", positive_qr, X, reference=np.linalg.qr)
    moduli = lambda a: jax.tree.map(jnp.abs, positive_qr(a))
    assert_fails("reference", moduli, X, reference=np.linalg.qr, up_to_sign=True)


@pytest.mark.parametrize(
    "a", [X.T @ X, (X + 1j * TABLE).conj().T @ (X + 1j * TABLE)], ids=["real", "complex"]
)
def test_batched_eigh(a):
    check_transforms(jnp.linalg.eigh, a, reference=np.linalg.eigh, up_to_sign=True, batched=True)
    assert_fails("batched", lambda a: jnp.linalg.eigvalsh(a)[::-1], a, batched=True)
