"""A trial with `activation: relu`, and the records of the trials before it."""

# ruff: noqa: F811 (the tests request the imported fixture)

from types import SimpleNamespace

import onnx
import pytest
from torch import nn

from slimcore import stages
from slimcore.pruning.pruner import apply_pruning_step
from slimcore.yolo.checkpoint import load_checkpoint
from sweeps.pipeline.events import ModelExported, TrialCompleted
from sweeps.planning.migration import record_fixed_settings
from tests.slimcore.yolo.test_activation import list_activation_types
from tests.sweeps.pipeline.test_resized_trials import sweep  # noqa: F401
from tracking.records import TrialRecord
from tracking.storage.sweep_directory import SweepDirectory
from tracking.storage.trial_repository import TrialRepository

pytestmark = pytest.mark.slow
SETTINGS = {"sparsity": 0.0, "ratio": 0.3, "criterion": "fisher"}


def test_relu_trial_uses_the_base_activation_for_importance_and_distillation(sweep, monkeypatch):
    step_types, finetune_types, finetune_model = [], [], stages.finetune_model

    def record_step_types(model, *args):
        step_types.append(list_activation_types(model.model))
        return apply_pruning_step(model, *args)

    def record_finetune_types(model, *args, base, **kwargs):
        finetune_types.extend(list_activation_types(each.model) for each in (model, base))
        return finetune_model(model, *args, base=base, **kwargs)

    monkeypatch.setattr("sweeps.pipeline.stages.apply_pruning_step", record_step_types)
    monkeypatch.setattr(stages, "finetune_model", record_finetune_types)
    relu = sweep.run_trial("t001", settings=SETTINGS | {"activation": "relu"})
    assert step_types == [{nn.SiLU}, {nn.SiLU}]
    assert finetune_types == [{nn.ReLU}, {nn.SiLU}]
    assert "Relu" in {node.op_type for node in onnx.load(sweep.path / relu[ModelExported].file).graph.node}
    final_model = load_checkpoint(sweep.path / relu[TrialCompleted].weights).model
    assert list_activation_types(final_model) == {nn.ReLU}


def test_trials_that_predate_the_setting_record_its_default_once_it_is_searched(tmp_path):
    repository = TrialRepository(SweepDirectory(tmp_path))
    repository.save_trial(TrialRecord(id="t001", status="complete", started=0, settings=SETTINGS))
    previous = SimpleNamespace(settings={"search": SETTINGS, "prune": {}})
    record_fixed_settings(repository, previous, ["ratio", "activation"])
    assert repository["t001"].settings == SETTINGS | {"activation": "keep"}
