import pytensor
import pytest


@pytest.fixture(autouse=True)
def without_c_compiler():
    """The reference would otherwise run g++ for constant folding and inner graphs."""
    with pytensor.config.change_flags(cxx=""):
        yield
