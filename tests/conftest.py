import collections
import gc
import zlib

import jax
import pytest
from hypothesis import HealthCheck, settings

from sumout._marginal.cheapest import Planner

jax.config.update("jax_enable_x64", True)
# The tests compile thousands of small programs and run each once.
jax.config.update("jax_disable_most_optimizations", True)
# They also leave millions of objects in JAX's caches, which each full collection would visit.
gc.set_threshold(50_000)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, help="run one in this many of each file's tests")


def pytest_collection_modifyitems(config, items):
    """The sample goes by a hash of the tests' names, and has at least one from every file."""
    by_file = collections.defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        by_file[item.path].append(item)
    sample = {item for tests in by_file.values() for item in tests[:: config.getoption("one_in")]}
    config.hook.pytest_deselected(items=[item for item in items if item not in sample])
    items[:] = [item for item in items if item in sample]


@pytest.fixture
def float32():
    """Run a test with JAX's default precision."""
    with jax.enable_x64(False):
        yield


@pytest.fixture
def optimized():
    """Compile as users do, for tests of the kernels that XLA rewrites most."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def always_hiding(monkeypatch):
    """Use hidden variables wherever they apply, whatever they cost."""
    monkeypatch.setattr(Planner, "cheapest", Planner.with_hidden)
