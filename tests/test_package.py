"""What importing the package needs and does, and that the reference lists all of it."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["pymc", "pytensor", "numpyro", "tqdm", "pandas", "arviz"]))
import jax
before = dict(jax.config.values)
import sumout, sumout.algebra, sumout.testing
assert jax.config.values == before
for extra in ("pymc", "numpyro", "pytensor"):
    try:
        __import__(f"sumout.{extra}")
    except ImportError as error:
        print(error)
"""


def test_the_core_needs_no_extra_and_a_missing_one_is_named():
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTRAS], text=True)
    for extra in ("pymc", "numpyro", "pytensor"):
        assert f'pip install ".[{extra}]"' in output


@pytest.mark.parametrize("module", ["", ".pymc", ".numpyro", ".pytensor", ".algebra", ".testing", ".dtypes"])
def test_the_reference_has_every_public_name(module):
    reference = (Path(__file__).parents[1] / "docs" / "reference.md").read_text()
    names = importlib.import_module(f"sumout{module}").__all__
    assert [name for name in names if f"`{name}" not in reference and f".{name}`" not in reference] == []
