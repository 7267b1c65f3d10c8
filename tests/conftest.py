import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_enable_x64", True)
# The tests compile thousands of small programs and run each once.
jax.config.update("jax_disable_most_optimizations", True)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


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
