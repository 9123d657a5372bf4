"""Trials of several input shapes in one stage cache."""

from types import SimpleNamespace

import onnx
import pytest

from slimcore import stages
from slimcore.image_size import get_height_width
from slimcore.yolo.checkpoint import load_checkpoint
from sweeps import driver
from sweeps.config.schema import read_settings
from sweeps.pipeline.context import TrialSpec
from sweeps.pipeline.events import EpochCompleted, ModelExported, ModelPruned, TrialCompleted
from sweeps.pipeline.locks import StageLockManager
from sweeps.pipeline.runner import TrialPipeline
from sweeps.planning import resume
from sweeps.planning.preflight import run_preflight
from sweeps.planning.rescoring import evaluate_stored_model
from sweeps.planning.resources import detect_local_resources
from tracking.storage.sweep_directory import SweepDirectory

SETTINGS = {"sparsity": 0.0, "ratio": 0.4, "align": 8, "levels": "stage"}
OTHER_IMGSZ = 32
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sweep(trained_checkpoint_path, get_dataset_path, tmp_path_factory, cpu):
    overrides = {"model": trained_checkpoint_path, "data": get_dataset_path("detect")}
    overrides |= {"finetune.epochs": 1, "finetune.echo": 1, "prune.measure": "flops"}
    plan = run_preflight(read_settings(None, overrides), [detect_local_resources()])
    path = tmp_path_factory.mktemp("sweep")
    directory = SweepDirectory(path)
    context, locks = driver.create_trial_context(plan, directory), StageLockManager(directory.root)

    def run_trial(trial_id, **fields):
        events = TrialPipeline(context, TrialSpec(id=trial_id, **fields), cpu, locks).run()
        return {type(event): event for event in events}

    record = resume.write_sweep(directory, plan, None)
    return SimpleNamespace(path=path, root=directory.root, record=record, plan=plan, run_trial=run_trial)


def read_input_shape(path):
    dimensions = onnx.load(path).graph.input[0].type.tensor_type.shape.dim
    return dimensions[2].dim_value, dimensions[3].dim_value


def test_resized_baseline_has_its_own_export_and_scores_also_when_rescored(sweep, cpu):
    base, resized = sweep.run_trial("base"), sweep.run_trial("base-32x32", imgsz=OTHER_IMGSZ)
    assert ModelPruned not in resized
    assert resized[ModelExported].shape == base[ModelExported].shape
    assert resized[TrialCompleted].measures.val != base[TrialCompleted].measures.val
    for events, imgsz in ((base, 64), (resized, OTHER_IMGSZ)):
        exported, completed = events[ModelExported], events[TrialCompleted]
        assert exported.imgsz == load_checkpoint(sweep.path / completed.weights).imgsz == imgsz
        assert read_input_shape(sweep.path / exported.file) == get_height_width(imgsz)
        rescored = evaluate_stored_model(
            sweep.root, sweep.record, completed.weights, sweep.plan.dataset, cpu, trust=False
        )
        assert rescored == completed.measures
    assert len(list(sweep.path.glob("stages/measure-*"))) == 2


def test_extension_continues_its_parents_weights_and_curve_at_its_shape(sweep):
    fields = {"settings": SETTINGS | {"ratio": 0.2, "levels": "keep"}, "imgsz": OTHER_IMGSZ}
    parent = sweep.run_trial("parent", **fields)
    parent_weights = parent[TrialCompleted].weights
    extension = sweep.run_trial("extension", parent_weights=parent_weights, **fields)
    assert ModelPruned not in extension
    assert extension[ModelExported].file == parent[ModelExported].file
    assert [events[EpochCompleted].epochs[-1].epoch for events in (parent, extension)] == [1, 2]
    assert extension[TrialCompleted].weights != parent_weights
    assert load_checkpoint(sweep.path / extension[TrialCompleted].weights).imgsz == OTHER_IMGSZ


def test_trial_is_analyzed_and_trained_at_its_shape_with_a_full_size_teacher(sweep, monkeypatch):
    sizes, finetune_model = [], stages.finetune_model

    def record_sizes(model, *args, base, **kwargs):
        sizes.append((model.imgsz, base.imgsz))
        return finetune_model(model, *args, base=base, **kwargs)

    monkeypatch.setattr(stages, "finetune_model", record_sizes)
    full, small = (
        sweep.run_trial(f"t{imgsz}", settings=SETTINGS, imgsz=imgsz) for imgsz in (64, OTHER_IMGSZ)
    )
    assert sizes == [(64, 64), (OTHER_IMGSZ, 64)]
    assert load_checkpoint(sweep.path / small[TrialCompleted].weights).imgsz == OTHER_IMGSZ
    full_sizes, small_sizes = (events[ModelPruned].report.levels.object_sizes for events in (full, small))
    assert small_sizes == pytest.approx([size / 2 for size in full_sizes], abs=0.1)
