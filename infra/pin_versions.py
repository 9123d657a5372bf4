"""The steps of `make upgrade` that read and rewrite version requirements. Run it in the project's root."""

import argparse
import re
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

PYPROJECT = Path("pyproject.toml")
CONSTRAINTS = Path("constraints.txt")
KUBERAY_JOB = Path("infra/kuberay-job.yaml")
CAP_OPERATOR = "<="
ACCELERATOR_PREFIXES = ("cuda-", "nvidia-", "triton", "pytorch-triton")
"""Each build of torch selects its own versions of these, so a pin would exclude every other build."""
CONSTRAINTS_HEADER = (
    "# The tested versions, written by `make upgrade`. torch selects its own CUDA libraries.\n"
)


def select_requirements(lines: list[str], extra: str) -> list[Requirement]:
    """Parse `lines`, and return those whose markers match this platform and `extra`."""
    requirements = [Requirement(line) for line in lines]
    return [
        requirement
        for requirement in requirements
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra})
    ]


def read_requirements() -> list[Requirement]:
    """Return the direct requirements of the project with its `dev` extra."""
    project = tomllib.loads(PYPROJECT.read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    pending = select_requirements(project["dependencies"] + extras["dev"], "")
    requirements = []
    while pending:
        requirement = pending.pop(0)
        if requirement.name == project["name"]:
            for extra in sorted(requirement.extras):
                pending += select_requirements(extras[extra], "")
        else:
            requirements.append(requirement)
    return requirements


def list_uncapped() -> None:
    """Print the direct requirements without their caps, as a requirements file."""
    for requirement in read_requirements():
        bounds = [str(bound) for bound in requirement.specifier if bound.operator != CAP_OPERATOR]
        requirement.specifier = SpecifierSet(",".join(bounds))
        print(requirement)


def collect_installed_versions(requirements: list[Requirement]) -> dict[str, str]:
    """Return the installed versions of `requirements` and their transitive dependencies, by package name.

    Accelerator libraries, and local version labels such as `+cu126`, are omitted.
    """
    versions: dict[str, str] = {}
    visited: set[tuple[str, str]] = set()
    pending = list(requirements)
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        if name.startswith(ACCELERATOR_PREFIXES):
            continue
        distribution = metadata.distribution(name)
        versions[name] = Version(distribution.version).public
        for extra in ("", *requirement.extras):
            if (name, extra) not in visited:
                visited.add((name, extra))
                pending += select_requirements(distribution.requires or [], extra)
    return versions


def write_pins() -> None:
    """Write the installed versions to the constraints file, the caps and the KubeRay job."""
    versions = collect_installed_versions([*read_requirements(), Requirement("pip")])
    pins = "".join(f"{name}=={version}\n" for name, version in sorted(versions.items()))
    pyproject = re.sub(
        rf'("([\w.-]+)[^"\n]*{CAP_OPERATOR})[\w.]+',
        lambda match: match[1] + versions[canonicalize_name(match[2])],
        PYPROJECT.read_text(encoding="utf-8"),
    )
    job = re.sub(r"(rayVersion: ).*", rf'\1"{versions["ray"]}"', KUBERAY_JOB.read_text(encoding="utf-8"))
    CONSTRAINTS.write_text(CONSTRAINTS_HEADER + pins, encoding="utf-8")
    PYPROJECT.write_text(pyproject, encoding="utf-8")
    KUBERAY_JOB.write_text(job, encoding="utf-8")


if __name__ == "__main__":
    commands = {"list-uncapped": list_uncapped, "write-pins": write_pins}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    commands[parser.parse_args().command]()
