"""The versions of the packages that affect a result."""

from importlib.metadata import version


def get_package_versions(*extra_packages: str) -> dict[str, str]:
    """Return the installed versions of the core packages and of `extra_packages`, by name.

    Raises:
        PackageNotFoundError: A package is not installed.
    """
    return {
        name: version(name) for name in ("slimsweep", "ultralytics", "torch", "onnxruntime", *extra_packages)
    }
