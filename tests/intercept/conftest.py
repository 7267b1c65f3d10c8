import jax
import pytest


@pytest.fixture(autouse=True)
def jax_is_left_as_it_was():
    before = jax.extend.core.get_opaque_trace_state()
    yield
    assert jax.extend.core.get_opaque_trace_state() == before


@pytest.fixture(autouse=True)
def quick_compilation():
    """These tests compile thousands of tiny programs and run each once."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
