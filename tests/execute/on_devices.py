"""Run by `test_sharding.py` in new processes: `on_devices.py DEVICES [PORT PROCESS]`."""

import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.stats import norm
from jax.sharding import NamedSharding, PartitionSpec
from numpyro.infer import HMC, MCMC
from numpyro.infer.util import log_density

import sumout.numpyro

RNG = np.random.default_rng(0)
THETA, Y, ITEM = RNG.normal(size=12), RNG.normal(size=(202, 40)), RNG.integers(1000, size=8080)


def sequences(z, theta, y):
    return theta[3:].reshape(3, 3)[z[:, :-1], z[:, 1:]].sum() + norm.logpdf(y, theta[z]).sum()


def long_format(z, theta, y):
    return theta[3 + z].sum() + norm.logpdf(y.ravel(), theta[z[ITEM]]).sum()


def compare(logp, support, mesh, y):
    results, memory = [], []
    for own in (None, mesh):
        marginal = sumout.marginalize(lambda z, theta: logp(z, theta, y), support, mesh=own, executor="xla")
        compiled = jax.jit(jax.value_and_grad(marginal)).lower(THETA).compile()
        results.append([*compiled(THETA), marginal.marginals(THETA), marginal.mode(THETA)])
        memory.append(compiled.memory_analysis().temp_size_in_bytes)
    for alone, spread in zip(*results, strict=True):
        np.testing.assert_allclose(spread, alone, rtol=1e-9)
    report = marginal.explain(THETA)
    assert report.work_per_device < 1.1 * report.work / mesh.size
    assert memory[1] < 1.5 * memory[0] / mesh.size, memory


def chains_on_separate_devices():
    marginal = sumout.marginalize(lambda z, theta: sequences(z, theta, Y[:1]), sumout.Discrete(3, (1, 40)))
    draws = []
    for method in ("parallel", "vectorized"):
        sampler = HMC(
            potential_fn=lambda theta: 5 * theta @ theta - marginal(theta),
            step_size=0.05,
            num_steps=3,
            trajectory_length=None,
            adapt_step_size=False,
        )
        mcmc = MCMC(
            sampler, num_warmup=0, num_samples=5, num_chains=4, chain_method=method, progress_bar=False
        )
        mcmc.run(jax.random.key(0), init_params=np.stack([THETA] * 4))
        draws.append(mcmc.get_samples(group_by_chain=True))
    assert len(draws[0].devices()) == 4
    np.testing.assert_allclose(*draws, rtol=1e-8)


def numpyro_model(mesh):
    def model():
        mean = numpyro.sample("mean", dist.Normal())
        with numpyro.plate("rows", Y.size):
            numpyro.sample("y", dist.Normal(mean * numpyro.sample("z", dist.Bernoulli(0.3))), obs=Y.ravel())

    spread = sumout.numpyro.marginalize(model, mesh=mesh)
    want = norm.logpdf(0.5) + np.log(0.7 * norm.pdf(Y) + 0.3 * norm.pdf(Y, 0.5)).sum()
    np.testing.assert_allclose(log_density(spread, (), {}, {"mean": 0.5})[0], want)
    assert sumout.numpyro.explain(spread).work_per_device == 2 * Y.size // mesh.size


def main(devices, port=None, process=None):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", devices)
    if port is not None:
        jax.distributed.initialize(
            f"127.0.0.1:{port}", 2, process, coordinator_bind_address=f"127.0.0.1:{port}"
        )
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    compare(sequences, sumout.Discrete(3, Y.shape), mesh, Y)
    if port is None:
        chains_on_separate_devices()
        numpyro_model(mesh)
        compare(long_format, sumout.Discrete(3, 1000), mesh, Y)
        marginal = sumout.marginalize(sequences, sumout.Discrete(3, (200, 40)), mesh=mesh)
        placed = jax.device_put(Y[:200], NamedSharding(mesh, PartitionSpec("data")))
        with jax.set_mesh(mesh):
            explicit = jax.grad(marginal)(THETA, placed)
        np.testing.assert_allclose(explicit, jax.grad(marginal)(THETA, Y[:200]))
    print(f"agreed on {mesh.size} devices")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
