import jax
import pytest


@pytest.fixture(autouse=True)
def jax_is_left_as_it_was():
    before = jax.extend.core.get_opaque_trace_state()
    yield
    assert jax.extend.core.get_opaque_trace_state() == before
