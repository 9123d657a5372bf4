"""Prevents a stored sweep from running code that the user has not agreed to.

A target's `command`, `inference_command` and local `python` are programs, and so are the checkpoints of a
sweep with `trust_model`. Those that the user gives, in a sweep file or in flags, are recorded as trusted on
this machine. A stored sweep may be someone else's, so its programs run only if they are among those.
"""

import hashlib
import json
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slimcore.errors import SlimError
from slimcore.offline import get_cache_directory
from sweeps.config.loader import ConfigLoader
from tracking.storage.sweep_directory import SweepDirectory

TargetSettings = Mapping[str, Mapping[str, Any]]
"""The settings of targets, by name."""

_PROGRAM_KEYS = ("command", "inference_command", "python", "working_directory", "ssh", "resource")
"""Everything that determines which program runs, and where."""


@dataclass(frozen=True)
class _Program:
    description: str
    identity: str
    """JSON, whose digest names the trust record."""

    @property
    def record_path(self) -> Path:
        return get_cache_directory("trusted-programs") / hashlib.sha256(self.identity.encode()).hexdigest()


def trust_programs(targets: TargetSettings) -> None:
    """Record the programs of `targets` as trusted."""
    _write_records(_list_target_programs(targets))


def trust_checkpoints(directory: SweepDirectory) -> None:
    """Record that `trust_model` in the sweep file of `directory` has the user's consent."""
    _write_records([_get_checkpoint_program(directory)])


def trust_stored_programs(source: str) -> list[str]:
    """Record the programs of a sweep's directory or sweep file as trusted, and describe each."""
    programs = _read_stored_programs(source, {})
    _write_records(programs)
    return [program.description for program in programs]


def require_trusted_programs(targets: TargetSettings, source: str) -> None:
    """Check that the stored `targets` start only trusted programs.

    Args:
        targets: The targets that are about to be used.
        source: The sweep's directory that they were read from.

    Raises:
        SlimError: A program is not trusted. The message lists all that `slimsweep trust` would add.
    """
    _require_records(_list_target_programs(targets), source)


def check_sweep_file(file: str | Path | None, overrides: Mapping[str, Any]) -> None:
    """Check that `file` starts only trusted programs, if it is in a stored sweep's directory.

    Args:
        file: The sweep file, or None.
        overrides: The user's own settings. If they set `trust_model`, the file's value does not apply.

    Raises:
        SlimError: A program is not trusted. The message lists all that `slimsweep trust` would add.
    """
    if file and SweepDirectory(Path(file).expanduser().parent).has_sweep():
        _require_records(_read_stored_programs(str(file), overrides), str(file))


def _require_records(programs: Iterable[_Program], source: str) -> None:
    if all(program.record_path.exists() for program in programs):
        return
    descriptions = [
        program.description
        for program in _read_stored_programs(source, {})
        if not program.record_path.exists()
    ]
    raise SlimError(
        f"{source} would run code that you have not trusted on this machine: {'; '.join(descriptions)}. "
        f"If you trust it, run `slimsweep trust {shlex.quote(source)}`."
    )


def _write_records(programs: Iterable[_Program]) -> None:
    for program in programs:
        program.record_path.parent.mkdir(parents=True, exist_ok=True)
        program.record_path.touch()


def _read_stored_programs(source: str, overrides: Mapping[str, Any]) -> list[_Program]:
    """Return the programs of a sweep file, or of a sweep's directory with its former targets."""
    path = Path(source).expanduser()
    if path.is_file():
        directory, settings = SweepDirectory(path.parent), ConfigLoader(source, {}).load_values()
        targets = settings.get("targets")
    else:
        directory = SweepDirectory(source)
        sweep = directory.read_sweep()
        settings, targets = sweep.settings, sweep.former_targets | sweep.get_target_settings(None)
    programs = _list_target_programs(targets) if isinstance(targets, Mapping) else []
    if settings.get("trust_model") and "trust_model" not in overrides and directory.has_sweep():
        programs.append(_get_checkpoint_program(directory))
    return programs


def _list_target_programs(targets: TargetSettings) -> list[_Program]:
    programs = []
    for name, settings in targets.items():
        if not isinstance(settings, Mapping):
            continue
        # Over SSH, `python` names a program on the user's device, which a sweep's files cannot provide.
        has_local_python = settings.get("python") and not settings.get("ssh")
        if settings.get("command") or settings.get("inference_command") or has_local_python:
            values = {key: settings[key] for key in _PROGRAM_KEYS if settings.get(key)}
            # JSON escapes a terminal's control characters.
            identity = json.dumps(values, default=str)
            programs.append(_Program(f"target {name!r} with {identity}", identity))
    return programs


def _get_checkpoint_program(directory: SweepDirectory) -> _Program:
    # Another sweep can later have the same path, and a modified copy of this sweep has the same id.
    identity = json.dumps({"directory": directory.root.path, "sweep_id": directory.read_sweep().id})
    return _Program("the model and every checkpoint of this sweep, through `trust_model: true`", identity)
