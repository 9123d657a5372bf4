"""When a sweep searches ReLU by default."""

import pytest

from slimcore.yolo.activation import replace_activations_with_relu
from slimcore.yolo.checkpoint import load_checkpoint
from sweeps.config.schema import read_settings
from sweeps.console.tables import format_preflight_report
from sweeps.planning import resume
from sweeps.planning.activations import resolve_activations
from sweeps.planning.preflight import run_preflight
from sweeps.planning.resources import NodeResources
from tracking.storage.sweep_directory import SweepDirectory

INT8_TARGET = {"targets.cpu.precision": "int8"}


def resolve_activation_dimension(model, overrides):
    settings = read_settings(None, {"model": "m.pt", "data": "d.yaml", **INT8_TARGET, **overrides})
    return resolve_activations(settings, model, None).get_search_dimensions().get("activation")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, ["keep", "relu"]),
        ({"prune.activation": "keep"}, None),
        ({"prune.activation": "relu"}, "relu"),
        ({"search.activation": "keep"}, "keep"),
        ({"targets.cpu.precision": "fp32"}, None),
        ({"targets.cpu.runtime": "tensorrt"}, None),
        ({"finetune.epochs": 5}, None),
        ({"search.criterion": "gamma"}, None),
        ({"search.ratio": [0.5, 0.7]}, None),
        ({"sampler": "tpe"}, None),
    ],
)
def test_relu_is_a_default_choice_only_for_the_default_recipe_on_an_int8_cpu(
    overrides, expected, trained_checkpoint_path
):
    assert resolve_activation_dimension(load_checkpoint(trained_checkpoint_path).model, overrides) == expected


def test_model_without_smooth_activations_has_no_choice(trained_checkpoint_path):
    model = load_checkpoint(trained_checkpoint_path).model
    replace_activations_with_relu(model)
    assert resolve_activation_dimension(model, {}) is None


def test_resumed_sweep_keeps_its_choices(trained_checkpoint_path, get_dataset_path, tmp_path):
    def create_plan(overrides, previous=None, file=None):
        inputs = {"model": trained_checkpoint_path, "data": get_dataset_path("detect"), **overrides}
        return run_preflight(read_settings(file, inputs), [NodeResources(cpus=2, gpus=0)], previous)

    directory = SweepDirectory(tmp_path / "sweep")
    searched = resume.write_sweep(directory, create_plan(INT8_TARGET), None)
    for plan in (create_plan(INT8_TARGET, searched), create_plan({}, searched, directory.settings.path)):
        assert plan.settings.search["activation"] == ["keep", "relu"]
        assert "searched activations: keep, relu" in "".join(format_preflight_report(plan.report))
        assert resume.read_resumable_sweep(directory, plan)

    fixed = resume.write_sweep(directory, create_plan(INT8_TARGET | {"prune.activation": "keep"}), None)
    plan = create_plan(INT8_TARGET, fixed)
    assert "activation" not in plan.settings.get_search_dimensions()
    assert plan.report.searched_activations == ()
