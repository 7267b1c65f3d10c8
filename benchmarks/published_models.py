"""Published kinds of model in their textbook form, each beside its sum by hand, on simulated data."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from by_hand import Model, bernoulli, binomial, forward, log_choose, normal, poisson, require
from jax.scipy.special import logsumexp

from sumout import Discrete


def dynamic_occupancy(rng, sites=1000, years=12, visits=3):
    """Sites are colonised and go extinct, and visits may miss the species."""
    state = [rng.random(sites) < 0.5]
    for _ in range(years - 1):
        state.append(rng.random(sites) < np.where(state[-1], 0.8, 0.15))
    y = rng.binomial(1, 0.4 * np.array(state).T[..., None], (sites, years, visits))

    def logp(z, p):
        occupied = z[:, :-1] * p["persist"] + (1 - z[:, :-1]) * p["colonise"]
        seen = bernoulli(y, z[..., None] * p["detect"][:, None])
        return bernoulli(z[:, 0], p["first"]).sum() + bernoulli(z[:, 1:], occupied).sum() + seen.sum()

    def by_hand(p):
        hits, detect = y.sum(-1).T, p["detect"][:, None]
        seen = jnp.stack(
            [hits == 0, jnp.exp(hits * jnp.log(detect) + (visits - hits) * jnp.log1p(-detect))], -1
        )
        move = jnp.array([[1 - p["colonise"], p["colonise"]], [1 - p["persist"], p["persist"]]])
        return forward(jnp.array([1 - p["first"], p["first"]]) * seen[0], lambda a, e: a @ move * e, seen[1:])

    params = {"first": 0.5, "persist": 0.8, "colonise": 0.15, "detect": np.full(years, 0.4)}
    return Model(f"{sites:,} sites, {years} years", Discrete(2, (sites, years)), logp, by_hand, params)


def multistate_recapture(rng, animals=1000, years=10, places=3):
    """The Arnason-Schwarz model: marked animals survive and move. The last state is dead, or not seen."""
    params = {"survive": np.linspace(0.7, 0.9, places), "detect": np.linspace(0.4, 0.6, places)}
    params["move"] = 2.0 * np.eye(places)

    def matrices(p):
        alive = jnp.column_stack([p["survive"][:, None] * jax.nn.softmax(p["move"]), 1 - p["survive"]])
        seen = jnp.column_stack([jnp.diag(p["detect"]), 1 - p["detect"]])
        dead = jnp.eye(places + 1)[-1:]
        return jnp.vstack([alive, dead]), jnp.vstack([seen, dead])

    move, see = map(np.asarray, matrices(params))
    marked, released = rng.integers(years - 1, size=animals), rng.integers(places, size=animals)
    after, state, y = np.arange(years) > marked[:, None], released, np.zeros((animals, years), int)
    for t in range(years):
        state = np.where(after[:, t], rng.multinomial(1, move[state]).argmax(-1), state)
        y[:, t] = rng.multinomial(1, see[state]).argmax(-1)

    def logp(z, p):
        move, see = matrices(p)
        terms = jnp.where(after[:, 1:], move[z[:, :-1], z[:, 1:]] * see[z[:, 1:], y[:, 1:]], 1.0)
        return jnp.log(terms).sum() + require(after | (z == released[:, None]))

    def by_hand(p):
        move, see = matrices(p)
        step = lambda a, x: jnp.where(x[0][:, None], a @ move * x[1], a)
        return forward(jnp.eye(places + 1)[released], step, (after.T[1:], see.T[y.T[1:]]))

    variables = Discrete(places + 1, (animals, years))
    return Model(f"{animals:,} animals, {years} years", variables, logp, by_hand, params)


def integer_autoregression(rng, steps=2000):
    """INAR(2): a count is new arrivals plus the survivors of each of the two counts before it."""
    y = [5, 5]
    for _ in range(steps):
        y.append(rng.binomial(y[-1], 0.4) + rng.binomial(y[-2], 0.2) + rng.poisson(3))
    y = np.array(y)
    k = np.arange(y.max() + 1)

    def logp(z, p):
        kept = binomial(z["one"], y[1:-1], p["thin"][0]) + binomial(z["two"], y[:-2], p["thin"][1])
        return (kept + poisson(y[2:] - z["one"] - z["two"], p["rate"])).sum()

    def by_hand(p):
        one, two = (jnp.exp(binomial(k, k[:, None], thin)) for thin in p["thin"])
        arrive = jnp.exp(poisson(k - k[:, None], p["rate"]))
        rest = jnp.where(k >= k[:, None], (two @ arrive)[:, abs(k - k[:, None])], 0)
        return jnp.log(jnp.einsum("ai,biy->aby", one, rest)[y[1:-1], y[:-2], y[2:]]).sum()

    variables = {name: Discrete(len(k), (steps,)) for name in ("one", "two")}
    return Model(f"{steps:,} steps", variables, logp, by_hand, {"thin": np.array([0.4, 0.2]), "rate": 3.0})


def chain_binomial(rng, people=60, generations=10):
    """The Reed-Frost epidemic, where only some of the cases are reported."""
    cases = [2]
    for _ in range(generations):
        cases.append(rng.binomial(people - sum(cases[1:]), 1 - 0.97 ** cases[-1]))
    y, k = rng.binomial(cases[1:], 0.6), np.arange(people + 1)

    def logp(new, p):
        susceptible = people - jnp.cumsum(new) + new
        infectious = jnp.concatenate([jnp.array([2]), new[:-1]])
        risk = 1 - (1 - p["outside"]) * p["escape"] ** infectious
        return (binomial(new, susceptible, risk) + binomial(y, new, p["report"])).sum()

    def by_hand(p):
        risk = 1 - (1 - p["outside"]) * p["escape"] ** k
        infect = jnp.exp(binomial(k, k[:, None, None], risk[:, None]))  # Susceptible, infectious, new.

        def step(alpha, reported):
            moved = jnp.einsum("si,sin->sn", alpha, infect) * reported
            return moved.at[k[:, None] + k, k].get(mode="fill", fill_value=0)

        first = jnp.zeros((people + 1,) * 2).at[people, 2].set(1)
        return forward(first, step, jnp.exp(binomial(y[:, None], k, p["report"])), axis=(0, 1))

    params = {"escape": 0.97, "outside": 0.001, "report": 0.6}
    size = f"{people} people, {generations} generations"
    return Model(size, Discrete(people + 1, (generations,)), logp, by_hand, params)


def knowledge_tracing(rng, pupils=2000, trials=30, skills=5):
    """Each trial practises one skill, which the pupil may learn and never forgets."""
    skill = rng.integers(skills, size=pupils)
    known = np.maximum.accumulate(rng.random((pupils, trials)) < 0.12, axis=1)
    y = rng.binomial(1, np.where(known, 0.9, 0.25))
    done = np.arange(trials) < rng.integers(5, trials + 1, (pupils, 1))

    def logp(z, p):
        first, learn, guess, slip = (p[name][skill, None] for name in ("first", "learn", "guess", "slip"))
        knows = jnp.concatenate([first, jnp.where(z[:, :-1] == 1, 1.0, learn)], axis=1)
        return (
            bernoulli(z, knows).sum()
            + jnp.where(done, bernoulli(y, jnp.where(z == 1, 1 - slip, guess)), 0).sum()
        )

    def by_hand(p):
        first, learn, guess, slip = (p[name][skill] for name in ("first", "learn", "guess", "slip"))
        right = jnp.stack([guess, 1 - slip])
        seen = jnp.where(done.T[:, None], jnp.where(y.T[:, None], right, 1 - right), 1)
        step = lambda a, e: jnp.stack([a[0] * (1 - learn), a[0] * learn + a[1]]) * e
        return forward(jnp.stack([1 - first, first]) * seen[0], step, seen[1:], axis=0)

    params = {"first": 0.12, "learn": 0.12, "guess": 0.25, "slip": 0.1}
    params = {name: np.full(skills, value) for name, value in params.items()}
    return Model(f"{pupils:,} pupils, {trials} trials", Discrete(2, (pupils, trials)), logp, by_hand, params)


def ecological_inference(rng, districts=500, most=300):
    """The convolution likelihood: each district's votes are the sum of two groups' binomial counts."""
    sizes, x = rng.integers(20, most, (2, districts)), rng.normal(size=districts)
    votes = rng.binomial(sizes, [[0.3], [0.6]]).sum(0)

    def logp(first, p):
        turnout = jax.nn.sigmoid(p["level"][:, None] + p["slope"][:, None] * x)
        return (binomial(first, sizes[0], turnout[0]) + binomial(votes - first, sizes[1], turnout[1])).sum()

    def by_hand(p):
        k, odds = np.arange(most)[:, None], p["level"][:, None] + p["slope"][:, None] * x
        terms = log_choose(sizes[0], k) + log_choose(sizes[1], votes - k) + k * (odds[0] - odds[1])
        return logsumexp(terms, axis=0).sum() + votes @ odds[1] - (sizes * jax.nn.softplus(odds)).sum()

    params = {"level": np.array([-0.8, 0.4]), "slope": np.array([0.1, -0.1])}
    size = f"{districts} districts, groups to {most}"
    return Model(size, Discrete(most, (districts,)), logp, by_hand, params)


def factorial_hmm(rng, steps=1000, chains=5, states=3, outputs=4):
    """Independent chains add up to the mean of one Gaussian output."""
    params = {
        "move": np.tile(3.0 * np.eye(states), (chains, 1, 1)),
        "mean": rng.normal(size=(chains, states, outputs)),
    }
    each = np.arange(chains)
    state = np.cumsum(rng.random((steps, chains)) < 0.1, axis=0) % states
    y = rng.normal(params["mean"][each, state].sum(1))

    def logp(z, p):
        moves = jax.nn.log_softmax(p["move"])[each, z[:-1], z[1:]].sum()
        return moves - chains * np.log(states) + normal(y, p["mean"][each, z].sum(1), 1.0).sum()

    def by_hand(p):
        joint = np.array(list(itertools.product(range(states), repeat=chains)))
        mean, move = p["mean"][each, joint].sum(1), jax.nn.softmax(p["move"])
        seen = jnp.exp(y @ mean.T - 0.5 * (mean**2).sum(1) + normal(y, 0, 1.0).sum(1, keepdims=True))

        def step(alpha, e):
            for matrix in move:
                alpha = (alpha.reshape(states, -1).T @ matrix).ravel()
            return alpha * e

        return forward(seen[0] / len(joint), step, seen[1:])

    size = f"{steps:,} steps, {chains} chains of {states}"
    return Model(size, Discrete(states, (steps, chains)), logp, by_hand, params)


def pair_hmm(rng, length=30):
    """Two sequences are aligned by a path of matches (0) and gaps (1, 2), and then padding (3)."""
    x = rng.integers(4, size=length)
    y = np.roll(np.where(rng.random(length) < 0.2, rng.integers(4, size=length), x), 2)

    def matrices(p):
        opens, extends = p["open"], p["extend"]
        move = jnp.array(
            [[1 - 2 * opens, opens, opens], [1 - extends, extends, 0], [1 - extends, 0, extends]]
        )
        return move, jax.nn.softmax(p["pair"], axis=None)

    def logp(z, p):
        move, pair = matrices(p)
        move = jnp.pad(move, (0, 1)).at[:, 3].set(1.0)
        i, j = jnp.cumsum((z == 0) | (z == 1)), jnp.cumsum((z == 0) | (z == 2))
        matched = pair[jnp.asarray(x)[i - 1], jnp.asarray(y)[j - 1]]
        seen = jnp.where(z == 0, matched, jnp.where(z == 3, 1.0, 0.25))
        moves = move[jnp.concatenate([jnp.array([0]), z[:-1]]), z]
        return jnp.log(moves * seen).sum() + require((i[-1] == length) & (j[-1] == length))

    def by_hand(p):
        move, pair = matrices(p)
        lag = np.arange(length + 1) - np.arange(length + 1)[:, None]
        run = jnp.where(lag > 0, (move[2, 2] / 4) ** np.maximum(lag - 1, 0), 0) * move[0, 2] / 4

        def row(above, matched):
            match = jnp.pad((move[:, 0] @ above)[:-1] * matched, (1, 0))
            return jnp.stack([match, move[:, 1] @ above / 4, match @ run])

        first = jnp.zeros((3, length + 1)).at[0, 0].set(1).at[2].set(run[0])
        return forward(first, row, pair[x[:, None], y], end=np.eye(length + 1)[-1], axis=(0, 1))

    params = {"open": 0.05, "extend": 0.3, "pair": 2.0 * np.eye(4)}
    return Model(f"2 sequences of {length}", Discrete(4, (2 * length,)), logp, by_hand, params)


def ion_channels(rng, steps=2000, channels=6):
    """Like channels open and close independently, and the current shows how many are open."""
    y = rng.normal((np.cumsum(rng.random((steps, channels)) < 0.05, axis=0) % 2).sum(1), 0.4)

    def logp(z, p):
        moves = bernoulli(z[1:], jnp.where(z[:-1] == 1, 1 - p["close"], p["open"])).sum()
        return bernoulli(z[0], 0.5).sum() + moves + normal(y, p["current"] * z.sum(1), p["noise"]).sum()

    def by_hand(p):
        k = np.arange(channels + 1)
        before, after = k[:, None, None], k[:, None]
        move = jnp.exp(
            binomial(k, before, 1 - p["close"]) + binomial(after - k, channels - before, p["open"])
        ).sum(-1)
        seen = jnp.exp(normal(y[:, None], p["current"] * k, p["noise"]))
        return forward(jnp.exp(binomial(k, channels, 0.5)) * seen[0], lambda a, e: a @ move * e, seen[1:])

    params = {"open": 0.05, "close": 0.06, "current": 1.0, "noise": 0.4}
    return Model(
        f"{steps:,} steps, {channels} channels", Discrete(2, (steps, channels)), logp, by_hand, params
    )


def pedigree(rng, markers=2000, children=8):
    """Genotypes of four grandparents, two parents and their children, from sequencing reads."""
    father, mother = np.array([0, 2] + [4] * children), np.array([1, 3] + [5] * children)
    frequency, passed = rng.uniform(0.1, 0.9, markers), np.arange(3) / 2
    genes = list(rng.binomial(2, frequency, (4, markers)))
    for f, m in zip(father, mother, strict=True):
        genes.append(rng.binomial(1, genes[f] / 2) + rng.binomial(1, genes[m] / 2))
    depth = rng.poisson(5, (len(genes), markers))
    reads = rng.binomial(depth, 0.02 + 0.48 * np.array(genes))
    mendel = np.array([[np.convolve([1 - a, a], [1 - b, b]) for b in passed] for a in passed])

    def logp(g, p):
        founders = binomial(g[:4], 2, p["frequency"]).sum()
        inherited = jnp.log(jnp.asarray(mendel)[g[father], g[mother], g[4:]]).sum()
        return founders + inherited + binomial(reads, depth, p["error"] + (0.5 - p["error"]) * g).sum()

    def by_hand(p):
        g = np.arange(3)[:, None]
        k, q = np.arange(depth.max() + 1), p["frequency"]
        table = jnp.exp(binomial(k, k[:, None], p["error"] + (0.5 - p["error"]) * g[..., None]))
        seen = table[:, depth, reads].swapaxes(0, 1)
        founders = seen[:4] * jnp.stack([(1 - q) ** 2, 2 * q * (1 - q), q**2])
        parents = jnp.einsum("pam,pbm,abc->pcm", founders[::2], founders[1::2], mendel) * seen[4:6]
        offspring = jnp.einsum("abc,kcm->kabm", mendel, seen[6:]).prod(0)
        return jnp.log((parents[0][:, None] * parents[1] * offspring).sum((0, 1))).sum()

    size = f"{len(genes)} people, {markers:,} markers"
    return Model(size, Discrete(3, depth.shape), logp, by_hand, {"frequency": frequency, "error": 0.02})


def noisy_or_diagnosis(rng, diseases=100, findings=200, positive=10):
    """A two-layer noisy-or network. By hand is Quickscore, an alternating sum over the positive findings."""
    links = rng.uniform(0.2, 0.9, (findings, diseases)) * (rng.random((findings, diseases)) < 0.06)
    y = (np.arange(findings) < positive).astype(int)

    def logp(d, p):
        absent = (1 - p["leak"]) * jnp.prod(1 - links * d, axis=1)
        return bernoulli(d, p["prevalence"]).sum() + bernoulli(y, 1 - absent).sum()

    def by_hand(p):
        subsets = np.array(list(itertools.product([0, 1], repeat=positive)))
        spared = np.exp(subsets @ np.log1p(-links[:positive]) + np.log1p(-links[positive:]).sum(0))
        terms = jnp.log1p(p["prevalence"] * (spared - 1)).sum(1) + subsets @ jnp.log1p(-p["leak"][:positive])
        return jnp.log((-1.0) ** subsets.sum(1) @ jnp.exp(terms)) + jnp.log1p(-p["leak"][positive:]).sum()

    # Large leaks, as the alternating sum loses its digits when the positive findings are unlikely.
    params = {"prevalence": rng.uniform(0.01, 0.1, diseases), "leak": np.full(findings, 0.5)}
    return Model(
        f"{diseases} diseases, {positive} positive findings", Discrete(2, (diseases,)), logp, by_hand, params
    )


def switching_autoregression(rng, steps=1000, lags=4):
    """Hamilton's business cycle: an autoregression about a mean that switches between two regimes."""
    y = rng.normal(np.where(np.cumsum(rng.random(steps) < 0.1) % 2, 1.2, -0.4), 0.8)
    window = np.arange(lags, steps)[:, None] - np.arange(lags + 1)

    def logp(z, p):
        gap = y - p["mean"][z]
        expected = sum(p["ar"][k - 1] * gap[lags - k : steps - k] for k in range(1, lags + 1))
        moves = jax.nn.log_softmax(p["move"])[z[:-1], z[1:]].sum()
        return np.log(0.5) + moves + normal(gap[lags:], expected, p["noise"]).sum()

    def by_hand(p):
        past = np.array(list(itertools.product([0, 1], repeat=lags + 1)))  # The newest regime is first.
        weights, move = jnp.append(1.0, -p["ar"]), jax.nn.softmax(p["move"])
        seen = jnp.exp(normal((y[window] @ weights)[:, None], p["mean"][past] @ weights, p["noise"]))
        first, last_move = 0.5 * move[past[:, 1:], past[:, :-1]].prod(1), move[past[:, 1], past[:, 0]]
        return forward(
            first * seen[0], lambda a, e: jnp.tile(a.reshape(-1, 2).sum(1), 2) * e, last_move * seen[1:]
        )

    params = {
        "mean": np.array([-0.4, 1.2]),
        "ar": np.linspace(0.1, -0.2, lags),
        "move": 2.0 * np.eye(2),
        "noise": 0.8,
    }
    return Model(f"{steps:,} steps, {lags} lags", Discrete(2, (steps,)), logp, by_hand, params)


PUBLISHED = [
    dynamic_occupancy,
    multistate_recapture,
    integer_autoregression,
    chain_binomial,
    knowledge_tracing,
    ecological_inference,
    factorial_hmm,
    pair_hmm,
    ion_channels,
    pedigree,
    noisy_or_diagnosis,
    switching_autoregression,
]
