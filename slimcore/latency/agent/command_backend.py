"""Runs the user's own program on a model, and reads its latencies or collects its outputs."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from slimcore.latency.agent.backend import AgentRequest, RuntimeBackend
from slimcore.latency.agent.samples import LatencySamples

SETTINGS_SUFFIX = ".command.json"
"""The file beside the model that has the commands' arguments, their working directory and the timeout."""
CALIBRATION_SUFFIX = ".calibration.npy"
PLACEHOLDER_PATTERN = re.compile(r"\{(\w+)\}")
_MAX_STDERR_LENGTH = 1000
_MAX_LATENCY_MS = 1e9


class CommandBackend(RuntimeBackend):
    """Runs one command per request. A failure exits the agent with a one-line message."""

    def __init__(self, request: AgentRequest, model_paths: list[Path]) -> None:
        self.request, self.networks, self.version = request, [], "command"
        self._model_path = model_paths[0]
        settings = json.loads(self._model_path.with_suffix(SETTINGS_SUFFIX).read_text())
        self._commands: dict[str, list[str]] = settings["commands"]
        self._timeout_s: float = settings["timeout_s"]
        self._stdout_path = self._model_path.with_suffix(".stdout")
        self._stderr_path = self._model_path.with_suffix(".stderr")
        working_directory = Path(settings["working_directory"] or ".").expanduser()
        if not working_directory.is_dir():
            sys.exit(f"working_directory={working_directory} is not a directory.")
        os.chdir(working_directory)
        for arguments in self._commands.values():
            arguments[0] = os.path.expanduser(arguments[0])  # noqa: PTH111 (`Path` would remove a leading ./)
            _require_executable(arguments[0])

    def measure_latency(self) -> list[LatencySamples]:
        """Run `command`, and return the samples on the last line of its stdout."""
        arguments = self._commands["command"]
        self._run_command(arguments)
        last_line = self._stdout_path.read_text("utf-8-sig", "replace").strip().rpartition("\n")[2]
        try:
            return [LatencySamples(wall_ms=parse_latencies(last_line))]
        except ValueError as error:
            self._exit_with_stderr(
                f"The last line that {arguments[0]} printed is {last_line[:200]!r}, which {error}. "
                'Expected JSON such as {"latency_ms": [4.1, 4.0, 4.2]}.'
            )

    def run_inference(self, images_path: Path, output_stem: Path) -> None:
        """Run `inference_command`, and move each `outputN.npy` that it wrote to the response."""
        arguments = self._commands["inference_command"]
        output_directory = images_path.with_name("outputs")
        output_directory.mkdir()
        self._run_command(arguments, inputs=str(images_path), outputs=str(output_directory))
        if not (output_directory / "output0.npy").is_file():
            self._exit_with_stderr(f"{arguments[0]} wrote no output0.npy into the directory {{outputs}}.")
        for path in output_directory.glob("output*.npy"):
            path.rename(f"{output_stem}.{path.name}")

    def _run_command(self, arguments: list[str], **placeholder_values: str) -> None:
        placeholder_values.update(
            onnx=str(self._model_path),
            calibration=str(self._model_path.with_suffix(CALIBRATION_SUFFIX)),
            precision=self.request.precision,
            threads=str(self.request.threads),
        )
        arguments = [
            PLACEHOLDER_PATTERN.sub(lambda match: placeholder_values[match[1]], argument)
            for argument in arguments
        ]
        program = arguments[0]
        try:
            exit_status = self._wait_for_exit(arguments)
        except OSError as error:
            sys.exit(f"Cannot start {program}: {error.strerror}. Check the interpreter on its #! line.")
        except subprocess.TimeoutExpired:
            self._exit_with_stderr(f"{program} was killed after command_timeout={self._timeout_s:g} seconds.")
        if exit_status < 0:
            self._exit_with_stderr(
                f"{program} was killed by signal {-exit_status} ({signal.strsignal(-exit_status)})."
            )
        if exit_status:
            self._exit_with_stderr(f"{program} exited with status {exit_status}.")

    def _wait_for_exit(self, arguments: list[str]) -> int:
        # A background process that inherited a pipe would keep it open, so the output goes to files.
        with self._stdout_path.open("wb") as stdout, self._stderr_path.open("wb") as stderr:  # noqa: SIM117
            with _create_process_group() as group_id:
                return subprocess.call(
                    arguments,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    timeout=self._timeout_s,
                    preexec_fn=lambda: os.setpgid(0, group_id),
                )

    def _exit_with_stderr(self, message: str) -> NoReturn:
        lines = self._stderr_path.read_text("utf-8", "replace").splitlines()
        text = " | ".join(line.strip() for line in lines if line.strip())
        text = re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", text)
        if len(text) > _MAX_STDERR_LENGTH:
            text = f"...{text[-_MAX_STDERR_LENGTH:]}"
        sys.exit(f"{message} Its stderr: {text}" if text else f"{message} Its stderr is empty.")


def parse_latencies(line: str) -> list[float]:
    """Return the samples in a command's last line of output, in milliseconds.

    Raises:
        ValueError: The line is invalid. The message is a predicate, such as `is not JSON`.
    """
    try:
        response = json.loads(line)
    except ValueError:
        raise ValueError("is not JSON") from None
    samples = response.get("latency_ms") if isinstance(response, dict) else None
    if not isinstance(samples, list) or not samples:
        raise ValueError("has no list of samples under `latency_ms`")
    for sample in samples:
        if type(sample) not in (int, float) or not 0 < sample < _MAX_LATENCY_MS:
            raise ValueError(f"has the sample {sample!r:.40} instead of a positive, finite number")
    return [float(sample) for sample in samples]


def _require_executable(program: str) -> None:
    if shutil.which(program):
        return
    if "/" not in program:
        sys.exit(f"{program} is not on the PATH. For a file in {Path.cwd()}, write ./{program}.")
    path = Path(program).absolute()
    if path.is_file():
        sys.exit(f"{path} is not executable. Run `chmod +x` on it.")
    sys.exit(f"There is no program at {path}.")


@contextlib.contextmanager
def _create_process_group() -> Iterator[int]:
    """Yield the id of a process group that is killed when the block ends, or when the agent dies.

    Its leader waits for the end of a pipe from the agent, so this also works if the agent gets SIGKILL.
    """
    with subprocess.Popen(
        ["/bin/sh", "-c", "read line; kill -s KILL 0"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=os.setpgrp,
    ) as leader:
        yield leader.pid
