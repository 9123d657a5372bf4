"""Create a virtual environment for the running Python, replacing one that belongs to another Python.

Usage: python infra/create_venv.py DIRECTORY
"""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

INTERPRETER_DIRECTORIES = ("bin", "include", "lib")
"""The interpreter-specific subdirectories. Other files in the environment's directory are never deleted."""


def run_python(directory: Path, script: str) -> str | None:
    """Return the output of `script` in the environment's Python, or None if it fails or cannot start."""
    try:
        result = subprocess.run(
            [directory / "bin/python", "-I", "-c", script], capture_output=True, text=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return result.stdout.strip()


def create_venv(directory: Path) -> None:
    """Create the environment in `directory`, unless a working one with this Python's ABI exists.

    Raises:
        SystemExit: If `directory` is neither absent, empty nor a virtual environment.
    """
    if (directory / "pyvenv.cfg").is_file():
        abi = run_python(directory, "import sysconfig; print(sysconfig.get_config_var('SOABI'))")
        if abi != sysconfig.get_config_var("SOABI"):
            print(
                f"Replacing {directory}, which is not a Python {sysconfig.get_python_version()} environment."
            )
            for name in INTERPRETER_DIRECTORIES:
                if (directory / name).exists():
                    shutil.rmtree(directory / name)
        elif run_python(directory, "import pip") is not None:
            return
    elif directory.is_file() or any(directory.glob("*")):
        sys.exit(
            f"{directory} exists and is not a virtual environment. Move it, or set VENV to another path."
        )
    venv.create(directory, symlinks=True, with_pip=True)


if __name__ == "__main__":
    create_venv(Path(sys.argv[1]))
