from tests.intercept.conftest import quick_compilation  # noqa: F401
