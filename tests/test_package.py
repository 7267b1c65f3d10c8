"""What importing the package needs and does, and that the reference lists all of it."""

import importlib
import math
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]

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

WITHOUT_DEBUGGING = """
import sys
sys.modules["sumout._debug"] = None
import jax, sumout, sumout.algebra, sumout.numpyro, sumout.pymc, sumout.pytensor
assert set(sumout.__all__) <= set(dir(sumout)) and not hasattr(sumout, "no_such_name")
print(*jax.value_and_grad(sumout.marginalize(lambda z, a: a * z.sum(), sumout.Discrete(2, 3)))(0.0))
del sys.modules["sumout._debug"]
from sumout import *
assert find_nan is sumout.find_nan and jit(abs)(-1.0) == 1
"""


def test_summing_out_does_not_need_the_debugging_tools():
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_DEBUGGING], text=True)
    assert [float(x) for x in output.split()] == pytest.approx([3 * math.log(2), 1.5])


def test_the_core_needs_no_extra_and_a_missing_one_is_named():
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTRAS], text=True)
    for extra in ("pymc", "numpyro", "pytensor"):
        assert f'pip install ".[{extra}]"' in output


@pytest.mark.parametrize("module", ["", ".pymc", ".numpyro", ".pytensor", ".algebra", ".testing", ".dtypes"])
def test_the_reference_has_every_public_name(module):
    reference = (ROOT / "docs" / "reference.md").read_text()
    names = importlib.import_module(f"sumout{module}").__all__
    assert [name for name in names if f"`{name}" not in reference and f".{name}`" not in reference] == []


def test_the_pins_lie_in_the_supported_ranges_and_the_oldest_at_their_start():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for extra in project["optional-dependencies"].values() for line in extra]
    requirements = [Requirement(line) for line in (*project["dependencies"], *extras)]
    assert "sumout" not in [requirement.name for requirement in requirements]
    newest, oldest = (
        dict(line.split("==") for line in (ROOT / name).read_text().splitlines() if "==" in line)
        for name in ("constraints.txt", "constraints-oldest.txt")
    )
    for requirement in filter(lambda requirement: requirement.specifier, requirements):
        name, allowed = requirement.name.replace("_", "-"), requirement.specifier
        assert newest[name] in allowed and oldest[name] in allowed, name
        assert all(oldest[name].startswith(x.version) for x in allowed if x.operator == ">="), name
