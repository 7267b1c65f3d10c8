"""The manual's Python blocks and the docstrings' examples run, and every link leads somewhere."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import matplotlib
import pytest

from docs import rerun

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODULES = ["", ".pymc", ".numpyro", ".pytensor", ".algebra", ".testing", ".dtypes"]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_examples_run(page):
    """In order and in one namespace. A block prints or draws if the page shows that it does."""
    matplotlib.use("agg")
    for block, printed in rerun.run(page.read_text()):
        assert printed or not block["output"]
        assert matplotlib.pyplot.get_fignums() or not block["image"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_exist(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", [f"sumout{module}" for module in MODULES])
def test_every_public_function_has_an_example_that_holds(name):
    module, runner = importlib.import_module(name), doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for public in module.__all__:
        own = getattr(module, public)
        if inspect.isfunction(own) or inspect.isclass(own):
            tests = doctest.DocTestFinder().find(own, f"{name}.{public}", globs={"__name__": "model"})
            assert inspect.isclass(own) or tests[0].examples, public
            for test in tests:
                runner.run(test)
    assert runner.tries and not runner.failures


@pytest.mark.parametrize("name", [f"sumout{module}" for module in MODULES])
def test_the_site_has_every_public_function(name):
    listed = "".join(page.read_text() for page in (ROOT / "docs" / "api").iterdir()).split()
    module = importlib.import_module(name)
    functions = [public for public in module.__all__ if inspect.isfunction(getattr(module, public))]
    assert [public for public in functions if f"{name}.{public}" not in listed] == []
