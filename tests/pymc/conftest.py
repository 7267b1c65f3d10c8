import pytensor
import pytest


@pytest.fixture(autouse=True)
def no_c_compiler():
    """PyMC folds constants and finds initial points with C where it can, which only costs time here."""
    with pytensor.config.change_flags(cxx=""):
        yield
