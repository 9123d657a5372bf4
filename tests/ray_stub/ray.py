"""Shadows Ray under `pytest --fast`, in the test processes and in their subprocesses."""

raise ImportError(
    "A fast test must not import Ray. Add `@pytest.mark.slow` to the test, "
    "or `pytestmark = pytest.mark.slow` to its module if the import is at module level."
)
