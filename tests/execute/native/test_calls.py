"""The native executor under transforms, threads, other platforms, and calls that it refuses."""

import dataclasses
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax

import sumout
from sumout._execute.native import primitive
from tests.execute.native.graphs import GRAPHS, Graph, chains, eliminate, joined, random_tables, score
from tests.execute.native.test_terms import chain, stay_or_jump

SMALL = chains(3, 2, 4)


@st.composite
def small_graphs(draw):
    sizes = draw(st.lists(st.integers(1, 3), min_size=2, max_size=8))
    scope = st.lists(st.integers(0, len(sizes) - 1), min_size=1, max_size=3, unique=True)
    by_shape = {}
    for own in draw(st.lists(scope, min_size=1, max_size=12)):
        by_shape.setdefault(tuple(sizes[v] for v in own), []).append(own)
    return Graph(sizes, [(rows, draw(st.sampled_from(["own", "shared"]))) for rows in by_shape.values()])


@pytest.mark.parametrize("name, examples", [("native", 20), ("xla", 3)])
def test_generated_graphs_match_brute_force(name, examples):
    @settings(max_examples=examples)
    @given(small_graphs(), st.sampled_from([1, 500]))
    def check(graph, spread):
        executor = graph.executor(name)
        tree, tables = executor.tree, random_tables(executor.tree, 0, spread, 0.2)
        states = np.array(list(itertools.product(*map(range, graph.sizes))))
        scores = score(tree, tables, states)
        weights = np.exp(scores - logsumexp(scores))
        run = jax.jit(
            lambda t: (jax.value_and_grad(executor.total)(t), executor.marginals(t), executor.mode(t))
        )
        (total, gradient), (_, marginals), (_, mode) = run(tables)
        np.testing.assert_allclose(total, logsumexp(scores), rtol=1e-12, atol=1e-12)
        for group, got in zip(tree.groups, gradient, strict=True):
            want = np.zeros(got.shape)
            np.add.at(want, (*np.moveaxis(states[:, group.scopes], -1, 0), group.columns), weights[:, None])
            np.testing.assert_allclose(got, want, atol=1e-10)
        want = np.concatenate([np.bincount(column, weights) for column in states.T])
        np.testing.assert_allclose(joined(marginals), want, atol=1e-10)
        np.testing.assert_allclose(score(tree, tables, joined(mode)[None]), scores.max(), atol=1e-10)

    check()


def test_nested_vmap_with_some_tables_batched():
    executor = chains(3, 1, 20).executor()
    tables = [random_tables(executor.tree, seed) for seed in range(3)]
    moves, fits = np.stack([t[0] for t in tables[:2]], -1), np.stack([t[1] for t in tables])
    run = jax.value_and_grad(lambda move, fit: executor.total([move, fit]), 1)
    totals, gradients = jax.jit(jax.vmap(jax.vmap(run, (None, 0)), (-1, None)))(moves, fits)
    for i, j in np.ndindex(2, 3):
        want = eliminate(executor.tree, [moves[..., i], fits[j]])
        np.testing.assert_allclose(totals[i, j], want.total, rtol=1e-12)
        np.testing.assert_allclose(gradients[i, j].T.ravel(), want.marginals, atol=1e-12)
    outside = jax.grad(lambda fits: jax.vmap(lambda fit: executor.total([moves[..., 0], fit]))(fits).sum())(
        fits
    )
    np.testing.assert_allclose(outside, gradients[0], atol=1e-12)
    assert jax.vmap(lambda fit: executor.total([moves[..., 0], fit]))(fits[:0]).shape == (0,)


def test_a_draw_depends_on_its_key_alone():
    executor, keys = GRAPHS["tree"].executor(), jax.random.split(jax.random.key(1), 4)
    tables = random_tables(executor.tree)
    together = executor.sample(tables, keys)[1][0]
    apart = jax.vmap(lambda key: executor.sample(tables, key[None])[1][0][0])(keys[::-1])
    np.testing.assert_array_equal(together, apart[::-1])
    assert (together[0] != together[1]).any()


@pytest.mark.parametrize("graph", [chains(3, 4, 5), chains(3, 4, 40), chains(6, 4, 40)])
@pytest.mark.parametrize("spread", [1, 1000])
def test_copies_count_as_repeated_components(graph, spread):
    length, counts = len(graph.sizes) // 4, np.array([2, 1, 5, 3])
    executor, one = (
        graph.executor(copies=np.repeat(counts, length)),
        chains(graph.sizes[0], 1, length).executor(),
    )
    move, fit = random_tables(executor.tree, 0, spread, 0.2)
    answers = [eliminate(one.tree, [move, own]) for own in np.split(fit, 4, 1)]
    total, gradient = executor.factor_marginals([move, fit])
    np.testing.assert_allclose(total, counts @ [x.total for x in answers], rtol=1e-12)
    want = np.concatenate([n * x.marginals for n, x in zip(counts, answers, strict=True)])
    np.testing.assert_allclose(gradient[1].T.ravel(), want, atol=1e-9)
    want = logsumexp([np.log(n) + x.adjoints[0] for n, x in zip(counts, answers, strict=True)], 0)
    np.testing.assert_allclose(executor.adjoints([move, fit], [0])[1][0], want, rtol=1e-11, atol=1e-9)


def test_float32_is_rounded_only_at_the_end(float32):
    executor = GRAPHS["chain_10"].executor(dtype=np.float32)
    tables = [table.astype(np.float32) for table in random_tables(executor.tree, 0, 30, 0.1)]
    want = eliminate(executor.tree, [table.astype(float) for table in tables])
    total, marginals = executor.marginals(tables)
    assert total.dtype == marginals[0].dtype == np.float32
    np.testing.assert_allclose(total, want.total, rtol=1e-7)
    np.testing.assert_allclose(joined(marginals), want.marginals, rtol=1e-7, atol=1e-37)
    np.testing.assert_allclose(executor.adjoints(tables, [0])[1][0], want.adjoints[0], rtol=1e-7)


def test_higher_derivatives_build_the_xla_executor_when_asked_for():
    executor = SMALL.executor()
    move, fit = random_tables(executor.tree)
    states = np.array(list(itertools.product(range(3), repeat=8)))
    total = lambda move: executor.total([move, fit])
    jax.grad(total)(move)
    assert executor._sweeps.portable.cache_info().currsize == 0
    by_brute_force = lambda move: jax.nn.logsumexp(score(executor.tree, [move, fit], states))
    got, want = (jax.jit(jax.vmap(jax.hessian(f)))(np.stack([move, -move])) for f in (total, by_brute_force))
    np.testing.assert_allclose(got, want, atol=1e-12)


def test_only_the_cpu_gets_the_library():
    executor, keys = SMALL.executor(), jax.random.split(jax.random.key(0), 2)
    tables = random_tables(executor.tree)
    run = jax.jit(
        lambda t: (jax.value_and_grad(executor.total)(t), executor.mode(t), executor.adjoints(t, [1]))
    )
    traced = jax.jit(lambda t: (run(t), executor.sample(t, keys))).trace(tables)
    assert "sumout_sweep" in traced.lower().as_text()
    assert "sumout_sweep" not in traced.lower(lowering_platforms=("tpu",)).as_text()
    exported = jax.export.export(run)(tables)
    assert "@sumout_sweep" not in exported.mlir_module()
    jax.tree.map(
        lambda *pair: np.testing.assert_allclose(*pair, atol=1e-12), exported.call(tables), run(tables)
    )


FINGERPRINT = """
import hashlib, os, sys
os.sched_setaffinity(0, map(int, sys.argv[1:]))
import jax
import jax.numpy as jnp
jax.config.update("jax_enable_x64", True)
from tests.execute.native.graphs import chains, random_tables
executor = chains(4, 600, 50).executor()
assert executor.plan.schedule.part[-1] > 2
keys = jax.random.key(0)[None]
run = lambda t: (executor.factor_marginals(t), executor.adjoints(t, [0]), executor.sample(t, keys))
results = jax.tree.leaves(jax.jit(run)(random_tables(executor.tree, 0, 100)))
print(hashlib.sha256(b"".join(x.tobytes() for x in jax.device_get(results))).hexdigest())
"""


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_results_do_not_depend_on_the_number_of_threads():
    cores = [str(core) for core in os.sched_getaffinity(0)]
    one, many = (
        subprocess.check_output([sys.executable, "-c", FINGERPRINT, *own]) for own in (cores[:1], cores)
    )
    assert one == many


def test_calls_from_several_threads_do_not_meet():
    executor = chains(4, 300, 40).executor()
    run = jax.jit(executor.factor_marginals)
    inputs = [random_tables(executor.tree, seed) for seed in range(4)]
    alone = [jax.device_get(run(tables)) for tables in inputs]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda tables: jax.device_get(run(tables)), inputs * 10))
    jax.tree.map(np.testing.assert_array_equal, together, alone * 10)


def with_words(executor, query, tables):
    """The library's call, as a function of the plan's words."""

    def call(words):
        sweeps = dataclasses.replace(executor._sweeps, words=lambda: words)
        wanted = (0, 1) if query in (primitive.Query.FACTOR_MARGINALS, primitive.Query.ADJOINTS) else ()
        seeds = np.zeros((1, 2), np.uint32)
        return primitive._call_library(
            seeds, *tables, sweeps=sweeps, query=query, wanted=wanted, batch_axes=0
        )

    compiled = jax.jit(call)
    return lambda words: jax.block_until_ready(compiled(words))


@pytest.mark.parametrize("name", ["gaps", "chain_10", "second_order", "terms"])
def test_a_malformed_plan_is_refused_or_stays_in_bounds(name):
    """Under the sanitizers, this also shows that what passes the checks stays within its arrays."""
    graph = chain(40, 1, 8, stay_or_jump) if name == "terms" else GRAPHS[name]
    executor, rng, refused = graph.executor(), np.random.default_rng(0), 0
    tables, words = random_tables(executor.tree, 0, 200), executor._sweeps.words()
    calls = [with_words(executor, primitive.Query(query), tables) for query in range(2, 7)]
    places = np.sort(rng.permutation(len(words))[:200]) if name == "terms" else range(min(len(words), 120))
    for place in places:
        for value in (-1, 0, words[place] - 1, words[place] + 1, 100_000, -(2**31)):
            changed = words.copy()
            changed[place] = value
            try:
                calls[rng.integers(len(calls))](changed)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                assert "native executor refused" in str(error)
                refused += 1
    assert refused > 2 * len(places)
    with pytest.raises(jax.errors.JaxRuntimeError, match="cut short"):
        calls[0](words[:-1])
    with pytest.raises(jax.errors.JaxRuntimeError, match="does not have the plan's size"):
        jax.block_until_ready(executor.total([tables[0], tables[1][:-1]]))


def test_a_failed_allocation_is_an_error_and_the_next_call_works():
    executor = SMALL.executor()
    tables, words = random_tables(executor.tree), executor._sweeps.words()
    length = words[0] + 1  # The sources follow the header.
    enormous = np.insert(words, length + 1 + words[length], [2**27, 2**27, 1, 2**27, 0])
    enormous[length] += 5
    call = with_words(executor, primitive.Query.TOTAL, tables)
    with pytest.raises(jax.errors.JaxRuntimeError, match="could not allocate"):
        call(enormous)
    np.testing.assert_allclose(call(words)[0], eliminate(executor.tree, tables).total)


def test_many_small_arrays_each_get_their_own_results():
    shapes = [(3,), (2, 2), (0, 2), (2,), (4,), (1,), (2, 3), (3,), (2,)]
    rng = np.random.default_rng(0)
    scores = [rng.normal(size=(2, *shape)) for shape in shapes]

    def logp(z, scores):
        return sum(jnp.take_along_axis(x, own[..., None], -1).sum() for own, x in zip(z, scores, strict=True))

    m = sumout.marginalize(logp, [sumout.Discrete(x[-1], x[:-1]) for x in shapes], executor="native")
    marginals, mode = jax.vmap(lambda x: (m.marginals(x), m.mode(x)))(scores)
    for x, probabilities, states in zip(scores, marginals, mode, strict=True):
        np.testing.assert_allclose(probabilities, softmax(x, -1) if x.size else x)
        np.testing.assert_array_equal(states, x.argmax(-1))
