"""An architecture YAML is data: no field may execute code, with or without --trust-model."""

import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from torch import nn

from slimcore.data.dataset import Dataset
from slimcore.errors import SlimError
from slimcore.yolo.architecture import Architecture

PYPROJECT = Path(__file__).parents[3] / "pyproject.toml"
DATASET = Dataset(source=Path("data.yaml"), root=Path(), task="detect", names={0: "a"}, splits={}, digest="")
CONV = [-1, 1, "Conv", [16, 3, 2]]
CONFIG = {"backbone": [CONV], "head": [[[0], 1, "Detect", ["nc"]]]}
PAYLOAD = "open('executed', 'w')"


@pytest.fixture(autouse=True)
def assert_payload_not_executed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not Path("executed").exists()


def build_model(text):
    Path("model.yaml").write_text(text)
    return Architecture.from_file(Path("model.yaml")).build_model(DATASET, imgsz=64).model


@pytest.mark.parametrize(
    "overrides",
    [
        {"activation": PAYLOAD},
        {"activation": f"nn.LeakyReLU({PAYLOAD})"},
        {"activation": f"nn.ReLU(inplace={PAYLOAD})"},
        {"activation": "torch.save(0, 'executed')"},
        {"backbone": [[-1, 1, PAYLOAD, []]]},
        {"backbone": [[-1, 1, "torch_safe_load", ["executed"]], CONV]},
        {"backbone": [[-1, 1, "nn.init", []], CONV]},
        {"backbone": [[-1, 1, "Conv", [16, PAYLOAD]]]},
        {"backbone": [[PAYLOAD, 1, "Conv", [16]]]},
        {"backbone": [[-1, PAYLOAD, "Conv", [16]]]},
        {"head": [[[0], 1, f"Detect if {PAYLOAD} else Detect", ["nc"]]]},
        {"width_multiple": PAYLOAD},
        {"scales": {"n": [1, PAYLOAD, 1024]}},
        {"reg_max": PAYLOAD},
    ],
    ids=str,
)
def test_code_in_a_field_is_rejected(overrides):
    with pytest.raises(SlimError, match=r"cannot build model\.yaml"):
        build_model(yaml.safe_dump(CONFIG | overrides))


@pytest.mark.parametrize("key", ["nc", "channels", "scale", "kpt_shape", "yaml_file"])
def test_code_in_an_unused_or_overridden_field_is_ignored(key):
    assert build_model(yaml.safe_dump(CONFIG | {key: PAYLOAD})).names == DATASET.names


def test_python_tag_is_rejected():
    with pytest.raises(SlimError, match=r"model\.yaml"):
        build_model(yaml.safe_dump(CONFIG) + "nc: !!python/object/apply:os.mkdir [executed]\n")


def test_activation_applies_only_to_its_own_model():
    custom_model = build_model(yaml.safe_dump(CONFIG | {"activation": "nn.LeakyReLU(0.2)"}))
    assert custom_model.model[0].act.negative_slope == 0.2
    assert isinstance(build_model(yaml.safe_dump(CONFIG)).model[0].act, nn.SiLU)


def test_supported_range_excludes_untested_ultralytics_releases():
    """8.4.190 evaluates `activation`. These tests pass from 8.4.277, and `make upgrade` runs them."""
    dependencies = map(Requirement, tomllib.loads(PYPROJECT.read_text())["project"]["dependencies"])
    [requirement] = [item for item in dependencies if item.name == "ultralytics"]
    assert list(requirement.specifier.filter(["8.4.190", "8.4.276", "99"])) == []
