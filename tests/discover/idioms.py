"""Ways that people write densities. Each takes `z` of any even length with values 0..2, and 12 parameters.

`NARROW` maps each to the most entries that any table of its plan should have, however long `z` is.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import log_sigmoid, log_softmax, logsumexp, one_hot
from jax.scipy.special import xlogy
from jax.scipy.stats import bernoulli, multivariate_normal, norm, poisson

NARROW = {}
WIDE = []


def narrow(entries):
    def register(function):
        NARROW[function] = entries
        return function

    return register


def wide(function):
    WIDE.append(function)
    return function


def data(*shape):
    return np.sin(1.7 * np.arange(1, 1 + np.prod(shape))).reshape(shape)


def mask(n):
    return np.arange(n) % 5 % 3 != 1


def move(theta):
    return theta[3:].reshape(3, 3)


def fit(z, theta):
    return norm.logpdf(data(len(z)), theta[z]).sum()


# Indexing and movement


@narrow(9)
def shifted_by_concatenation(z, t):
    return move(t)[jnp.concatenate([jnp.zeros(1, int), z[:-1]]), z].sum() + fit(z, t)


@narrow(9)
def padded_and_differenced(z, t):
    return jnp.tanh(jnp.pad(t[z], (1, 0))[:-1] * t[z]).sum() + t[4] * (jnp.diff(z) != 0).sum()


@narrow(27)
def ring_reversed(z, t):
    return move(t)[jnp.roll(z, 1), z][::-1] @ data(len(z))


@narrow(9)
def reshaped_split_and_tiled(z, t):
    left, right = jnp.split(z.reshape(-1, 2).T, 2)
    return jnp.sin(jnp.tile(t[left], (2, 1)) * data(2, len(z) // 2) + jnp.repeat(t[3 + right], 2, 0)).sum()


@narrow(9)
def stacked_then_taken(z, t):
    options = jnp.stack([t[z[:-1]], 2 * t[z[:-1]] ** 2, data(len(z) - 1)], 1)
    return jnp.take_along_axis(log_softmax(options), z[1:, None], 1).sum()


@narrow(27)
def lag_chosen_by_a_state(z, t):
    steps = np.arange(2, len(z))
    return jnp.sin(t[z[steps - 1 - z[steps] % 2]] * data(len(steps))).sum()


@narrow(81)
def labels_of_labels(z, t):
    return (t[z[:3]][z[3:]] * data(len(z) - 3)).sum()


@narrow(3)
def window_at_a_state(z, t):
    return jax.vmap(lambda k, y: lax.dynamic_slice(t, (4 * k + 2,), (3,)) @ y)(z, data(len(z), 3)).sum()


@narrow(3)
def written_at_a_state(z, t):
    def row(k, y):
        return jnp.tanh(lax.dynamic_update_slice(y, t[:2], (k,)).at[2 - k].set(t[3]).at[k].mul(t[5])) @ y

    return jax.vmap(row)(z, data(len(z), 3)).sum()


@narrow(9)
def filled_in_among_data(z, t):
    full = jnp.asarray(np.arange(2 * len(z)) % 3).at[np.arange(len(z)) * 3 // 2].set(z)
    return move(t)[full[:-1], full[1:]].sum()


@narrow(9)
def negative_and_dropped_indices(z, t):
    counts = jnp.zeros(2).at[z].add(data(len(z)), mode="drop")
    return t[-1 - z].sum() + counts @ t[:2] + jnp.take(t, 7 * z, fill_value=0.3).sum()


@narrow(9)
def segment_maximum(z, t):
    return jnp.sin(jax.ops.segment_max(t[z] * data(len(z)), np.arange(len(z)) // 2, len(z) // 2)).sum()


@narrow(27)
def pedigree(z, t):
    child = np.arange(2, len(z), 2)
    return jnp.sin(t[z[child - 2]] + t[3 + z[child - 1]] * t[6 + z[child]]).sum() + fit(z, t)


@narrow(3)
def diagonal_of_an_outer_product(z, t):
    return jnp.trace(jnp.outer(t[z], t[3 + z])) + jnp.diagonal(move(t)[z[:, None], z]).sum()


# Sums


@narrow(9)
def transition_counts(z, t):
    return (jnp.zeros((3, 3)).at[z[:-1], z[1:]].add(1) * log_softmax(move(t))).sum() + fit(z, t)


@narrow(3)
def counts_and_means(z, t):
    return jnp.bincount(z, length=3) @ t[:3] + t[3] * jnp.mean(z == 1) - jnp.count_nonzero(z) * t[4]


@narrow(3)
def sums_by_label(z, t):
    return jax.ops.segment_sum(data(len(z), 2), z, 3).ravel() @ t[:6]


@narrow(3)
def centred_and_cumulative(z, t):
    return (
        (t[z] - t[z].mean()) @ data(len(z))
        + jnp.cumsum(t[3 + z]) @ data(len(z))
        + lax.cumsum(t[z], reverse=True)[1]
    )


@narrow(9)
def tempered_and_masked(z, t):
    terms = move(t)[z[:-1], z[1:]] + t[z[1:]]
    return jax.nn.sigmoid(t[0]) * jnp.where(mask(len(z) - 1), terms, 0.5).sum() / (1 + t[1] ** 2)


@narrow(9)
def sum_chosen_by_a_state(z, t):
    return jnp.where(z[0] == 1, fit(z[1:], t), t[z[0]] * z[1:].sum())


@narrow(9)
def running_sum_read_at_a_state(z, t):
    return jnp.cumsum(t[z[1:]])[2 * z[0]]


@narrow(3)
def mask_that_parameters_decide(z, t):
    return jnp.where(data(len(z)) > t[0], t[z].sum(), 0).sum() + t[1] * (t[z] > data(len(z))).sum()


@narrow(9)
def sparse_quadratic_form(z, t):
    adjacency, spin = np.eye(len(z), k=1), z - 1.0
    return spin @ (t[0] * adjacency) @ spin + (t[1] * adjacency * jnp.outer(t[z], t[z])).sum()


@narrow(9)
def sparse_design(z, t):
    return norm.logpdf(0.3, (np.eye(len(z)) - np.eye(len(z), k=1)) @ t[z]).sum()


@narrow(27)
def convolution(z, t):
    return norm.logpdf(data(len(z)), jnp.convolve(z - 1.0, t[:3], "same")).sum()


@narrow(9)
def windows(z, t):
    sums = lax.reduce_window(t[z], 0.0, lax.add, (2,), (1,), "VALID")
    return jnp.sin(sums).sum() + lax.reduce_window(t[3 + z], -np.inf, lax.max, (2,), (2,), "SAME").sum()


@narrow(9)
def hard_constraints(z, t):
    allowed = jnp.all(z[:-1] <= z[1:]) & ~jnp.any(z[::2] + z[1::2] == 3)
    return jnp.where(allowed, fit(z, t), -np.inf)


@narrow(9)
def constraint_by_cond(z, t):
    return lax.cond(jnp.any(z[:-1] == z[1:]), lambda: -np.inf, lambda: fit(z, t))


# Work along other axes


@narrow(9)
def network_on_embeddings(z, t):
    hidden = jax.nn.relu(move(t)[z[:-1]] + one_hot(z[1:], 3) @ move(t).T + data(len(z) - 1, 3))
    hidden = jax.nn.standardize(jax.nn.gelu(hidden @ data(3, 4)))
    return log_softmax(hidden)[:, 1].sum() + logsumexp(hidden, 1).sum()


@narrow(3)
def batched_linear_algebra(z, t):
    root = move(t) * (1 + z[:, None, None])
    cov, y = root @ root.mT + jnp.eye(3), data(len(z), 3)
    solved = jnp.linalg.solve(cov, y[..., None])[..., 0]
    spectrum = jnp.linalg.eigvalsh(cov)[:, 0] + jnp.linalg.slogdet(cov)[1]
    return (solved * y).sum() + spectrum.sum() + multivariate_normal.logpdf(y, t[:3], cov).sum()


@narrow(9)
def sorted_pairs(z, t):
    pairs = t[z].reshape(-1, 2) * data(len(z) // 2, 2)
    ranked = jnp.sort(pairs) @ t[3:5] + lax.top_k(pairs, 1)[0][:, 0] + jnp.cumprod(pairs, 1).prod(1)
    return ranked.sum() + t[5] * pairs.argmax(1).sum()


@narrow(3)
def interpolated(z, t):
    return jnp.interp(z * 0.7 + data(len(z)), np.linspace(-1, 3, 6), t[:6]).sum()


@narrow(3)
def spectrum(z, t):
    return jnp.abs(jnp.fft.rfft(move(t)[z] + data(len(z), 3))).sum()


@narrow(3)
def through_a_callback(z, t):
    squared = jax.pure_callback(np.square, jax.ShapeDtypeStruct((), int), z[0], vmap_method="sequential")
    return t[0] * squared + fit(z, t)


# Impossible states and derivative rules


@narrow(3)
def zero_inflated(z, t):
    return poisson.logpmf(np.arange(len(z)) % 3, z * jnp.exp(t[0])).sum() + t[z].sum()


@narrow(9)
def absorbing(z, t):
    alive = z > 0
    stay = bernoulli.logpmf(alive[1:], alive[:-1] * jax.nn.sigmoid(t[0])).sum()
    return stay + jnp.log(jnp.where(mask(len(z)), 1 - alive * 0.5, 0.2 + alive * t[1] ** 2)).sum()


@narrow(9)
def forbidden_moves(z, t):
    weights = jnp.exp(move(t)) * np.triu(np.ones((3, 3)))
    return t[0] ** 2 * jnp.log(weights / weights.sum(1, keepdims=True))[z[:-1], z[1:]].sum() + fit(z, t)


@narrow(9)
def masked_logits(z, t):
    moves = jax.nn.softmax(jnp.where(np.eye(3, dtype=bool), -np.inf, move(t)))
    return jnp.log(jnp.einsum("ti,ij,tj->t", one_hot(z[:-1], 3), moves, one_hot(z[1:], 3))).sum()


@narrow(3)
def powers_and_roots_of_zero(z, t):
    p = jax.nn.sigmoid(t[0]) * (z > 0)
    seen = np.arange(len(z)) % 2
    return (
        jnp.log(p**seen * (1 - p) ** (1 - seen)).sum()
        + jnp.sqrt(z * t[1] ** 2).sum()
        + xlogy(t[2] ** 2, p[0])
    )


@narrow(3)
def nan_in_masked_data(z, t):
    y = np.where(mask(len(z)), np.arange(len(z)) % 4, np.nan)
    terms = (
        norm.logpdf(y, t[z], jnp.exp(t[3])) + poisson.logpmf(y, jnp.exp(t[z])) + jnp.tanh(y[:, None] @ t[:1])
    )
    return jnp.where(np.isnan(y), 0, terms).sum()


@narrow(3)
def nan_where_parameters_rule_out(z, t):
    room = 1.4 + t[0] / 10 - z
    return jnp.where(room > 0, jnp.sqrt(room), -np.inf).sum()


@narrow(9)
def rules_on_shared_tables(z, t):
    return log_sigmoid(t[z[:-1]] * (z[1:] - 1)).sum() + jnp.logaddexp(t[z], data(len(z))).sum()


@jax.custom_vjp
def product(x, y):
    return x * y


product.defvjp(lambda x, y: (x * y, (x, y)), lambda saved, g: (g * saved[1], g * saved[0]))


@narrow(9)
def backward_rule_on_a_chain(z, t):
    return jnp.sin(product(t[z[:-1]], t[3 + z[1:]])).sum()


@narrow(9)
def nested_jit_and_remat(z, t):
    return jax.jit(jax.checkpoint(lambda z: jax.jit(lambda a, b: move(t)[a, b])(z[:-1], z[1:])))(z).sum()


@narrow(3)
def gradient_inside(z, t):
    return jnp.square(jax.grad(lambda x: jnp.sin(x * t[z]).sum())(data(len(z)))).sum()


# Loops and branches


@narrow(9)
def counted_loop(z, t):
    y = jnp.asarray(data(len(z)))
    return lax.fori_loop(1, len(z), lambda i, total: total + move(t)[z[i - 1], z[i]] * y[i], t[z[0]])


@narrow(9)
def loop_that_fills_a_buffer(z, t):
    def write(i, terms):
        return terms.at[i].set(move(t)[z[i - 1], z[i]])

    return lax.fori_loop(1, len(z), write, jnp.ones(len(z))) @ data(len(z))


@narrow(9)
def buffer_that_is_read_back(z, t):
    def write(i, carry):
        path, rows = carry
        row = jnp.stack([move(t)[path[i - 1], z[i]], t[z[i]]])
        return path.at[i].set(z[i]), lax.dynamic_update_slice(rows, row[None], (i // 2 * 2, 0))

    return lax.fori_loop(1, len(z), write, (jnp.ones_like(z), jnp.zeros((len(z), 2))))[1].sum()


@narrow(9)
def loop_that_counts_moves(z, t):
    def count(carry, now):
        return (now, carry[1].at[carry[0], now].add(1)), None

    return (lax.scan(count, (z[0], jnp.zeros((3, 3))), z[1:])[0][1] * move(t)).sum()


@narrow(27)
def window_of_states(z, t):
    def step(last, now):
        return jnp.append(last[1:], now), jnp.sin(t[last] @ t[4:6] * t[6 + now])

    return lax.scan(step, jnp.zeros(2, int), z)[1].sum()


@narrow(9)
def residual_in_reverse(z, t):
    def step(before, row):
        residual = row[1] - t[row[0]]
        return residual, norm.logpdf(residual, t[3] * before)

    return lax.scan(step, 0.0, (z, data(len(z))), reverse=True)[1] @ (2 + data(len(z)))


@narrow(9)
def skipped_by_cond(z, t):
    def step(carry, row):
        (before, total), (now, seen) = carry, row
        return lax.cond(seen, lambda: (now, total + move(t)[before, now]), lambda: carry), None

    return lax.scan(step, (z[0], 0.0), (z, mask(len(z))))[0][1]


@narrow(3)
def switched_by_a_state(z, t):
    branches = [lambda y: y * t[0], lambda y: jnp.sin(y * t[1]), lambda y: -y * y]
    return lax.map(lambda row: lax.switch(row[0], branches, row[1]), (z, data(len(z)))).sum()


@narrow(9)
def nested_loops(z, t):
    def subject(total, states):
        def step(carry, now):
            return (now, carry[1] + move(t)[carry[0], now]), None

        return lax.scan(step, (0, total), states)[0][1], None

    return lax.scan(subject, 0.0, z.reshape(2, -1))[0]


@narrow(9)
def ragged_while_loops(z, t):
    def subject(states, length):
        return lax.fori_loop(1, length, lambda i, total: total + move(t)[states[i - 1], states[i]], 0.0)

    return jax.vmap(subject)(z.reshape(2, -1), np.array([len(z) // 2, 2])).sum()


@narrow(9)
def validity_in_a_loop(z, t):
    def step(carry, now):
        before, ok, total = carry
        return (now, ok & (now >= before), jnp.where(now - before > 1, -np.inf, total + t[now])), None

    _, ok, total = lax.scan(step, (z[0], True, 0.0), z)[0]
    return jnp.where(ok, total, -np.inf)


@narrow(3)
def filter_for_each_class(z, t):
    def step(level, y):
        return jnp.tanh(t[z] * level + y), level * y

    return lax.scan(step, t[3 + z], data(7, len(z)))[1].sum()


@narrow(3)
def discounted(z, t):
    return lax.scan(lambda total, now: (jnp.tanh(t[3]) * total + t[now], None), 0.0, z)[0]


@narrow(3)
def filter_beside_the_states(z, t):
    def step(level, row):
        return 0.5 * level + t[3] * row[1], norm.logpdf(level, t[row[0]])

    return lax.scan(step, 0.0, (z, data(len(z))))[1].sum()


@narrow(3)
def loop_as_long_as_a_state(z, t):
    doublings = jax.vmap(lambda k: lax.while_loop(lambda x: x < 20, lambda x: 2 * x, 1 + 3 * k))(z)
    return jnp.sin(doublings * t[0]).sum()


# These couple every variable.


@narrow(3)
def totals_under_functions_that_cancel(z, t):
    prior = xlogy(one_hot(z, 3).sum(0), jax.nn.softmax(t[3:6])).sum()
    return prior - jnp.linalg.norm(data(len(z)) - t[z]) ** 2 + jnp.log(jnp.exp(t[6 + z]).prod())


@wide
def function_of_a_count(z, t):
    return jnp.sin(t[0] * z.sum()) + jnp.var(t[z])


@wide
def dense_regression(z, t):
    return norm.logpdf(0.2, data(4, len(z)) @ t[z]).sum()


@wide
def recurrent_state(z, t):
    return lax.scan(lambda h, now: (jnp.tanh(h + t[now]), h), 0.0, z)[1].sum()


@wide
def last_write_wins(z, t):
    return jnp.zeros(3).at[z].set(t[0] * data(len(z))) @ t[:3]


@wide
def ordered_by_parameters(z, t):
    return jnp.diff(t[z][jnp.argsort(t[0] * data(len(z)))]).prod()


@wide
def all_pairs(z, t):
    return (t[0] * (z[:, None] == z)).sum()


@wide
def each_times_the_mean(z, t):
    return (t[z] * z.mean()).sum()
