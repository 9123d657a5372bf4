"""Limits, references and command targets in the forms in which users type them."""

import pytest

from slimcore.errors import SlimError
from slimcore.latency.command_runtime import split_commands
from sweeps.config.schema import read_settings


@pytest.fixture
def read_text(tmp_path):
    def read_text(text):
        (tmp_path / "sweep.yaml").write_text(f"model: best.pt\ndata: data.yaml\n{text}")
        return read_settings(tmp_path / "sweep.yaml", {})

    return read_text


def test_optional_choice_is_case_insensitive(read_text):
    assert read_text("limits: {prefer: ACCURACY}").limits.prefer == "accuracy"


def test_class_names_of_min_recall_stay_text(read_text):
    limits = read_text("limits:\n  min_recall: {no: 0.8, 1.10: 0.7, null: 0.6, 3: 0.5}").limits
    assert limits.min_recall == {"no": 0.8, "1.10": 0.7, "null": 0.6, "3": 0.5}


def test_invalid_latency_limit_names_its_target_and_line(read_text):
    with pytest.raises(SlimError, match=r"sweep.yaml:6: `limits.max_latency_ms.rock` is '12,5'"):
        read_text("limits:\n  max_latency_ms:\n    pi: 40\n    rock: 12,5")


def test_empty_reference_is_rejected(read_text):
    with pytest.raises(SlimError, match=r"sweep.yaml:5: `references.1` is empty"):
        read_text("references:\n  - small.pt\n  -\n")


def test_command_may_continue_on_another_line_and_run_in_a_windows_path(read_text, tmp_path):
    target = read_text(r"""
targets:
  rock:
    runtime: command
    working_directory: tools\rknn
    command: |
      ./time.sh \
        {onnx}
""").targets["rock"]
    assert split_commands(target) == {"command": ["./time.sh", "{onnx}"]}
    assert target.working_directory == str(tmp_path / "tools/rknn")
