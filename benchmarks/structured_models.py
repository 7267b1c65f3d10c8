"""One model for each kind of structure and of unbounded count, beside its sum by hand, on simulated data."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from by_hand import Model, bernoulli, binomial, forward, log_choose, normal, poisson, require
from jax.scipy.special import logsumexp, xlogy
from scipy.special import gammaln

from sumout import Discrete, Unbounded


def _shifted(x, by=1):
    """Moved along the last axis towards its end, with zeros coming in."""
    return jnp.pad(x[..., :-by], [(0, 0)] * (x.ndim - 1) + [(by, 0)])


def left_to_right(rng, steps=2000, states=200):
    """The transition matrix is built from its two diagonals."""
    mean = rng.normal(size=states)
    y = rng.normal(mean[np.arange(steps) * states // steps])

    def logp(z, p):
        move = jnp.diag(p["stay"]) + jnp.diag(1 - p["stay"][:-1], 1)
        return require(z[0] == 0) + jnp.log(move[z[:-1], z[1:]]).sum() + normal(y, p["mean"][z], 1.0).sum()

    def by_hand(p):
        seen = jnp.exp(normal(y[:, None], p["mean"], 1.0))
        return forward(
            np.eye(states)[0] * seen[0],
            lambda a, e: (a * p["stay"] + _shifted(a * (1 - p["stay"]))) * e,
            seen[1:],
        )

    params = {"stay": np.full(states, 0.9), "mean": mean}
    return Model(f"{steps:,} steps, {states} states", Discrete(states, (steps,)), logp, by_hand, params)


def stay_or_jump(rng, steps=2000, states=200):
    """A haplotype copies one of a panel, and jumps to any at a rate that varies by step."""
    panel, gaps = rng.integers(2, size=(steps, states)), rng.exponential(size=steps - 1)
    y = panel[np.arange(steps), np.arange(steps) // 50 % states]

    def logp(z, p):
        jump = -jnp.expm1(-p["rate"] * gaps)
        copied = jnp.asarray(panel)[np.arange(steps), z] == y
        moves = jnp.log((1 - jump) * (z[1:] == z[:-1]) + jump / states).sum()
        return moves - np.log(states) + bernoulli(copied, 1 - p["error"]).sum()

    def by_hand(p):
        seen = jnp.where(panel == y[:, None], 1 - p["error"], p["error"])
        inputs = -jnp.expm1(-p["rate"] * gaps), seen[1:]
        return forward(seen[0] / states, lambda a, x: (a * (1 - x[0]) + x[0] / states) * x[1], inputs)

    params = {"rate": 0.02, "error": 0.01}
    return Model(f"{steps:,} steps, {states} states", Discrete(states, (steps,)), logp, by_hand, params)


def ctc(rng, batch=8, frames=300, length=50, letters=30):
    """A position among labels and blanks moves on by 0, 1 or 2, written with `where`."""
    labels = np.zeros((batch, 2 * length + 1), int)
    labels[:, 1::2] = rng.integers(1, letters, (batch, length))
    skips = (labels != np.roll(labels, 2, 1)) & (labels != 0)
    each, position = np.arange(batch)[:, None], np.arange(2 * length + 1)

    def logp(z, p):
        step = z[:, 1:] - z[:, :-1]
        allowed = (step == 0) | (step == 1) | ((step == 2) & jnp.asarray(skips)[each, z[:, 1:]])
        seen = jax.nn.log_softmax(p["logits"])[each, np.arange(frames), jnp.asarray(labels)[each, z]]
        return seen.sum() + require(allowed) + require(z[:, 0] < 2) + require(z[:, -1] >= 2 * length - 1)

    def by_hand(p):
        seen = jnp.take_along_axis(jax.nn.softmax(p["logits"]), labels[:, None], 2).swapaxes(0, 1)

        def step(alpha, e):
            return (alpha + _shifted(alpha) + _shifted(alpha, 2) * skips) * e

        return forward(seen[0] * (position < 2), step, seen[1:], end=position >= 2 * length - 1)

    size, params = (
        f"{batch} of {frames} frames, {length} labels",
        {"logits": rng.normal(size=(batch, frames, letters))},
    )
    return Model(size, Discrete(len(position), (batch, frames)), logp, by_hand, params)


def semi_markov(rng, steps=1000, states=3, longest=30):
    """Beside the state is the time left in it, which counts down."""
    y = rng.normal(np.arange(steps) // 12 % states)

    def logp(z, p):
        state, left = z["state"], z["left"]
        lasts = jax.nn.log_softmax(p["lasts"])[state, left]
        fresh = jax.nn.log_softmax(p["move"])[state[:-1], state[1:]] + lasts[1:]
        goes_on = jnp.where((state[1:] == state[:-1]) & (left[1:] == left[:-1] - 1), 0.0, -jnp.inf)
        moves = jnp.where(left[:-1] == 0, fresh, goes_on).sum()
        return lasts[0] - np.log(states) + moves + normal(y, p["mean"][state], 1.0).sum()

    def by_hand(p):
        lasts, move = jax.nn.softmax(p["lasts"]), jax.nn.softmax(p["move"])
        seen = jnp.exp(normal(y[:, None], p["mean"], 1.0))[..., None]

        def step(alpha, e):
            return (jnp.pad(alpha[:, 1:], ((0, 0), (0, 1))) + (alpha[:, 0] @ move)[:, None] * lasts) * e

        return forward(lasts / states * seen[0], step, seen[1:], axis=(0, 1))

    params = {
        "lasts": rng.normal(size=(states, longest)),
        "move": -2.0 * np.eye(states),
        "mean": np.arange(states) * 1.0,
    }
    variables = {"state": Discrete(states, (steps,)), "left": Discrete(longest, (steps,))}
    return Model(f"{steps:,} steps, spells to {longest}", variables, logp, by_hand, params)


def carried_stock(rng, steps=500, capacity=30):
    """A loop carries the length of a queue, with one possible arrival and departure in a step."""
    y = rng.normal(10 + 8 * np.sin(np.arange(steps) / 30), 2)

    def logp(z, p):
        def step(stock, flows):
            stock = jnp.clip(stock + flows[0] - flows[1], 0, capacity)
            return stock, stock

        _, stock = jax.lax.scan(step, 10, z)
        return bernoulli(z, p["flow"]).sum() + normal(y, stock, p["noise"]).sum()

    def by_hand(p):
        k, (comes, goes) = np.arange(capacity + 1), p["flow"]
        up, down = comes * (1 - goes), goes * (1 - comes)
        eye = np.eye(len(k))
        move = (
            up * eye[np.minimum(k + 1, capacity)] + down * eye[np.maximum(k - 1, 0)] + (1 - up - down) * eye
        )
        return forward(
            jnp.asarray(eye[10]), lambda a, e: a @ move * e, jnp.exp(normal(y[:, None], k, p["noise"]))
        )

    params = {"flow": np.array([0.4, 0.45]), "noise": 2.0}
    return Model(f"{steps} steps, stock to {capacity}", Discrete(2, (steps, 2)), logp, by_hand, params)


def _by_total(chances, most, end):
    """The log of the sum over totals of `end`, for independent events of (event, group)."""
    first = jnp.zeros((chances.shape[1], most + 1)).at[:, 0].set(1)
    return forward(first, lambda a, q: a * (1 - q) + _shifted(a) * q, chances[..., None], end)


def observed_total(rng, units=500):
    """Only a noisy count of the events is observed."""
    x = rng.normal(size=units)

    def logp(z, p):
        return bernoulli(z, jax.nn.sigmoid(p["slope"] * x)).sum() + poisson(
            units // 3, 1 + p["gain"] * z.sum()
        )

    def by_hand(p):
        seen = jnp.exp(poisson(units // 3, 1 + p["gain"] * np.arange(units + 1)))
        return _by_total(jax.nn.sigmoid(p["slope"] * x)[:, None], units, seen)

    return Model(f"{units} events", Discrete(2, (units,)), logp, by_hand, {"slope": 0.7, "gain": 0.6})


def group_totals(rng, groups=300, members=30):
    """Each group's total is known exactly."""
    x = rng.normal(size=(groups, members))
    totals = rng.binomial(members, 0.4, groups)

    def logp(z, p):
        return bernoulli(z, jax.nn.sigmoid(p["level"] + p["slope"] * x)).sum() + require(z.sum(1) == totals)

    def by_hand(p):
        return _by_total(jax.nn.sigmoid(p["level"] + p["slope"] * x.T), members, np.eye(members + 1)[totals])

    size = f"{groups} groups of {members}"
    return Model(size, Discrete(2, x.shape), logp, by_hand, {"level": -0.4, "slope": 0.7})


def _survival(rng, animals, years):
    return rng.binomial(1, 0.5 * np.cumprod(rng.random((animals, years)) < 0.85, axis=1))


def running_product(rng, animals=2000, years=15):
    """An animal is alive while it has survived every year."""
    y = _survival(rng, animals, years)

    def logp(z, p):
        return bernoulli(z, p["survive"]).sum() + bernoulli(y, p["detect"] * jnp.cumprod(z, axis=1)).sum()

    def by_hand(p):
        def step(a, x):
            survive, seen = x
            return jnp.stack(
                [
                    (a[0] + a[1] * (1 - survive)) * (1 - seen),
                    a[1] * survive * jnp.where(seen, p["detect"], 1 - p["detect"]),
                ]
            )

        return forward(jnp.zeros((2, animals)).at[1].set(1), step, (p["survive"], y.T), axis=0)

    params = {"survive": np.full(years, 0.85), "detect": 0.5}
    return Model(f"{animals:,} animals, {years} years", Discrete(2, y.shape), logp, by_hand, params)


def running_maximum(rng, units=500, steps=30, grades=5):
    """Damage is the worst shock so far."""
    chances = 0.3 ** np.arange(grades)
    y = rng.normal(
        np.maximum.accumulate(rng.choice(grades, (units, steps), p=chances / chances.sum()), axis=1)
    )

    def logp(z, p):
        return (
            jax.nn.log_softmax(p["shock"])[z].sum() + normal(y, jax.lax.cummax(z, axis=1), p["noise"]).sum()
        )

    def by_hand(p):
        shock = jax.nn.softmax(p["shock"])
        move = jnp.triu(jnp.tile(shock, (grades, 1)), 1) + jnp.diag(shock.cumsum())
        seen = jnp.exp(normal(y.T[..., None], np.arange(grades), p["noise"]))
        return forward(shock * seen[0], lambda a, e: a @ move * e, seen[1:])

    params = {"shock": np.log(chances), "noise": 1.0}
    return Model(f"{units} units, {steps} steps", Discrete(grades, y.shape), logp, by_hand, params)


def never_yet(rng, animals=500, years=8):
    """The Jolly-Seber model: an animal can enter if it was never alive, a product in a Python loop."""
    y = _survival(rng, animals, years)
    y = np.where(np.arange(years) >= rng.integers(years, size=(animals, 1)), y, 0)

    def logp(z, p):
        total, available, alive = 0.0, 1, 0
        for t in range(years):
            total += bernoulli(z[:, t], p["survive"] * alive + p["enter"][t] * available).sum()
            alive = z[:, t]
            available = available * (1 - alive)
        return total + bernoulli(y, p["detect"] * z).sum()

    def by_hand(p):
        def step(a, x):
            (waiting, alive, dead), (enter, seen) = a, x
            found = (waiting * enter + alive * p["survive"]) * jnp.where(seen, p["detect"], 1 - p["detect"])
            return jnp.stack(
                [waiting * (1 - enter) * (1 - seen), found, (dead + alive * (1 - p["survive"])) * (1 - seen)]
            )

        return forward(jnp.zeros((3, animals)).at[0].set(1), step, (p["enter"], y.T), axis=0)

    params = {"enter": np.full(years, 0.15), "survive": 0.85, "detect": 0.5}
    return Model(f"{animals} animals, {years} years", Discrete(2, y.shape), logp, by_hand, params)


def _change_points(rng, steps, changes, segment_of):
    rates = np.resize([2.0, 5.0, 3.0], changes + 1)
    y = rng.poisson(rates[np.arange(steps) * (changes + 1) // steps])

    def logp(z, p):
        return require(z[1:] > z[:-1]) + poisson(y, p["rate"][segment_of(z, np.arange(steps))]).sum()

    def by_hand(p):
        before = jnp.pad(poisson(y, p["rate"][:, None]).cumsum(1), ((0, 0), (1, 0)))
        gains = (before[:-1] - before[1:])[:, :-1]
        alpha = gains[0]
        for i in range(1, changes):  # The change point is at least i.
            alpha = jax.lax.associative_scan(jnp.logaddexp, alpha)[:-1] + gains[i, i:]
        return logsumexp(alpha) + before[-1, -1]

    return Model(
        f"{changes} changes, {steps} steps", Discrete(steps, (changes,)), logp, by_hand, {"rate": rates}
    )


def change_points_by_counting(rng, steps=500, changes=4):
    return _change_points(rng, steps, changes, lambda z, t: (t[:, None] >= z).sum(1))


def change_points_by_searchsorted(rng, steps=500, changes=4):
    return _change_points(rng, steps, changes, lambda z, t: jnp.searchsorted(z, t, side="right"))


def phylogeny(rng, tips=64, sites=1000):
    """All sites share each branch's matrix. Node i has the children 2i + 1 and 2i + 2."""
    bases, parent = rng.integers(4, size=(tips, sites)), np.arange(2 * tips - 2) // 2

    def matrices(p):
        keeps = jnp.exp(-p["length"])[:, None, None]
        return keeps * np.eye(4) + (1 - keeps) / 4

    def logp(z, p):
        nodes = jnp.concatenate([z, bases])
        branches = matrices(p)[np.arange(len(parent))[:, None], nodes[parent], nodes[1:]]
        return jnp.log(branches).sum() - sites * np.log(4)

    def by_hand(p):
        below, move = jnp.eye(4)[bases], matrices(p)
        while (n := len(below)) > 1:
            up = jnp.einsum("nab,nsb->nsa", move[n - 2 : 2 * n - 2], below)
            below = up[::2] * up[1::2]
        return jnp.log(below.mean(-1)).sum()

    params = {"length": rng.uniform(0.1, 1, len(parent))}
    return Model(f"{tips} tips, {sites:,} sites", Discrete(4, (tips - 1, sites)), logp, by_hand, params)


def skills(rng, people=2000, items=30, skills=6):
    """The DINA model: an item is likely to be right if the person has all the skills that it needs."""
    needs = (rng.random((items, skills)) < 0.3).astype(int)
    y = rng.integers(2, size=(people, items))

    def right(z, p):
        return jnp.where(jnp.prod(z[:, None] ** needs, axis=-1) == 1, 1 - p["slip"], p["guess"])

    def logp(z, p):
        return bernoulli(z, p["has"]).sum() + bernoulli(y, right(z, p)).sum()

    def by_hand(p):
        profiles = np.array(list(itertools.product([0, 1], repeat=skills)))
        chance = right(profiles, p).T
        seen = y @ jnp.log(chance) + (1 - y) @ jnp.log1p(-chance)
        return logsumexp(seen + bernoulli(profiles, p["has"]).sum(1), axis=1).sum()

    params = {"has": np.full(skills, 0.6), "slip": np.full(items, 0.1), "guess": np.full(items, 0.2)}
    return Model(f"{people:,} people, {skills} skills", Discrete(2, (people, skills)), logp, by_hand, params)


def mixture_by_counts(rng, rows=20_000, states=5):
    """The labels' prior is written with the count of each label."""
    y = rng.normal(rng.integers(states, size=rows))

    def logp(z, p):
        counts = jax.nn.one_hot(z, states).sum(0)
        return xlogy(counts, jax.nn.softmax(p["weight"])).sum() - 0.5 * jnp.linalg.norm(y - p["mean"][z]) ** 2

    def by_hand(p):
        return logsumexp(
            jax.nn.log_softmax(p["weight"])[:, None] - 0.5 * (y - p["mean"][:, None]) ** 2, axis=0
        ).sum()

    params = {"weight": np.zeros(states), "mean": np.arange(states) * 1.0}
    return Model(f"{rows:,} rows, {states} states", Discrete(states, (rows,)), logp, by_hand, params)


def _abundance(rng, sites, seen, summed, cutoff=50):
    """`seen(n, detect)` has each visit's term, and `summed(k, detect)` each site's for a column of counts."""
    x, k = rng.normal(size=sites), np.arange(cutoff)[:, None]

    def logp(n, p):
        return poisson(n, jnp.exp(p["level"] + p["slope"] * x)).sum() + seen(n[:, None], p["detect"]).sum()

    def by_hand(p):
        log_rate = p["level"] + p["slope"] * x
        terms = k * log_rate - gammaln(k + 1) + summed(k, p["detect"])
        return (logsumexp(terms, axis=0) - jnp.exp(log_rate)).sum()

    params = {"level": 1.5, "slope": 0.2, "detect": 0.3}
    return Model(f"{sites} sites, by hand to {cutoff}", Unbounded((sites,)), logp, by_hand, params)


def repeated_counts(rng, sites=500, visits=4):
    y = rng.binomial(rng.poisson(4.5, (sites, 1)), 0.3, (sites, visits))

    def summed(k, detect):
        hits = y.sum(1)
        return (
            log_choose(k[..., None], y).sum(-1)
            + hits * jnp.log(detect)
            + (visits * k - hits) * jnp.log1p(-detect)
        )

    return _abundance(rng, sites, lambda n, detect: binomial(y, n, detect), summed)


def royle_nichols(rng, sites=500, visits=4):
    y = rng.binomial(1, 1 - 0.7 ** rng.poisson(4.5, (sites, 1)), (sites, visits))

    def summed(k, detect):
        hits, missed = y.sum(1), np.maximum(k, 1) * jnp.log1p(-detect)
        terms = hits * jnp.log(-jnp.expm1(missed)) + (visits - hits) * missed
        return jnp.where(k > 0, terms, np.where(hits > 0, -np.inf, 0))

    return _abundance(rng, sites, lambda n, detect: bernoulli(y, 1 - (1 - detect) ** n), summed)


def open_population(rng, sites=100, years=8, cutoff=50):
    """The Dail-Madsen model: a year's count is its survivors plus its recruits."""
    counts = [rng.poisson(5, sites)]
    for _ in range(years - 1):
        counts.append(rng.binomial(counts[-1], 0.7) + rng.poisson(1.5, sites))
    y = rng.binomial(counts, 0.5)

    def logp(z, p):
        n = jnp.concatenate([z["first"][None], z["survivors"] + z["recruits"]])
        flows = binomial(z["survivors"], n[:-1], p["survive"]) + poisson(z["recruits"], p["recruit"])
        return poisson(z["first"], p["first"]).sum() + flows.sum() + binomial(y, n, p["detect"]).sum()

    def by_hand(p):
        k = np.arange(cutoff)
        move = jnp.exp(binomial(k, k[:, None], p["survive"])) @ jnp.exp(poisson(k - k[:, None], p["recruit"]))
        seen = jnp.exp(binomial(k[:, None], k, p["detect"]))[y]
        return forward(jnp.exp(poisson(k, p["first"])) * seen[0], lambda a, e: a @ move * e, seen[1:])

    flows = Unbounded((years - 1, sites))
    variables = {"first": Unbounded((sites,)), "survivors": flows, "recruits": flows}
    params = {"first": 5.0, "survive": 0.7, "recruit": 1.5, "detect": 0.5}
    return Model(f"{sites} sites, {years} years, by hand to {cutoff}", variables, logp, by_hand, params)


def integrated_population(rng, years=20, cutoff=100):
    """Young and surviving adults make up a census, and nests and ringed birds share their rates."""
    y, k = rng.poisson(30, years), np.arange(cutoff)

    def other_data(p):
        return poisson(95, 240 * p["breed"]) + binomial(118, 200, p["survive"])

    def logp(z, p):
        n = z["young"] + z["adults"]
        first = poisson(z["young"][0], 12.0) + poisson(z["adults"][0], 18.0)
        flows = poisson(z["young"][1:], p["breed"] * n[:-1] + p["arrive"]) + binomial(
            z["adults"][1:], n[:-1], p["survive"]
        )
        return first + flows.sum() + normal(y, n, p["noise"]).sum() + other_data(p)

    def by_hand(p):
        young = jnp.exp(poisson(k, p["breed"] * k[:, None] + p["arrive"]))
        adults = jnp.exp(binomial(k, k[:, None], p["survive"]))
        lag = k - k[:, None]
        move = jnp.einsum("na,nam->nm", adults, young[:, abs(lag)] * (lag >= 0))
        seen = jnp.exp(normal(y[:, None], k, p["noise"]))
        return forward(jnp.exp(poisson(k, 30.0)) * seen[0], lambda a, e: a @ move * e, seen[1:]) + other_data(
            p
        )

    variables = {name: Unbounded((years,)) for name in ("young", "adults")}
    params = {"breed": 0.4, "survive": 0.6, "arrive": 0.5, "noise": 5.0}
    return Model(f"{years} years, by hand to {cutoff}", variables, logp, by_hand, params)


STRUCTURED = [
    left_to_right,
    stay_or_jump,
    ctc,
    semi_markov,
    carried_stock,
    observed_total,
    group_totals,
    running_product,
    running_maximum,
    never_yet,
    change_points_by_counting,
    change_points_by_searchsorted,
    phylogeny,
    skills,
    mixture_by_counts,
    repeated_counts,
    royle_nichols,
    open_population,
    integrated_population,
]
