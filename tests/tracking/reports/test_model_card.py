import pytest

from slimcore.results import LevelChange
from sweeps.release.dataset import update_dataset_summary
from tracking.analysis.results_table import ResultsTable
from tracking.release_manifest import ReleaseManifest
from tracking.reports.model_card import render_model_card


def render_card(directory, record_factory, trial, baseline=None, other_trials=(), **sweep_fields):
    sweep = record_factory.create_sweep(**sweep_fields)
    baseline = baseline or record_factory.create_trial("base")
    table = ResultsTable.from_records(sweep, [baseline, trial, *other_trials])
    row = table.rows[1]
    manifest = ReleaseManifest(
        trial=trial.id,
        row=row,
        metric=table.metric,
        why="Selection reason.",
        finetune_epochs=None,
        class_names=("ship", "buoy"),
        arguments=("--trial", trial.id),
        versions={"slimsweep": "0.2.0"},
        artifacts=(),
    )
    return render_model_card(directory, sweep, table, baseline, trial, manifest)


def test_model_card_lists_metrics_and_pruned_structures(sweep_directory, record_factory):
    levels = LevelChange(removed=("P4", "P5"), kept=("P3",), stage="P5", object_sizes=(4.2, 37.8))
    trial = record_factory.create_trial(
        "t001",
        0.79,
        5,
        prune=record_factory.create_prune_report(levels=levels, removed_blocks=("model.4.m.1",)),
    )
    text = render_card(sweep_directory, record_factory, trial, class_names=("<b>|x", "oil_rig"))
    for expected in (
        "| mAP50-95, val | 0.8000 | 0.7900 |",
        "| mAP50-95, test | 0.7800 | 0.7700 |",
        "| Median latency on host CPU | 10.00 ms | 5.00 ms |",
        "Test CPU, onnxruntime 1.32, fp32, 1 thread.",
        "difference from the base model is 0.005",
        "| slimsweep | 0.2.0, and 0.1.0 in the sweep |",
        "Removed blocks: model.4.m.1.",
        "Removed detection levels: P4, P5. Kept: P3.",
        "from 4 to 38 pixels",
        r"Classes: \<b\>\|x, oil_rig",
        "from the base model: ship, buoy",
        f"slimsweep release {sweep_directory.root.path} --trial t001",
    ):
        assert expected in text


def test_model_card_splits_the_gain_of_a_pruned_model_at_another_shape(sweep_directory, record_factory):
    resized = record_factory.create_trial("base-32x64", 0.8, 4, imgsz=(32, 64), prune=None)
    trial = record_factory.create_trial("t001", 0.79, 2, imgsz=(32, 64))
    text = render_card(sweep_directory, record_factory, trial, other_trials=[resized])
    assert "| Input shape | 2.50× | +0.0000 |\n| Pruning | 2.00× | -0.0100 |\n\n" in text
    assert "| Speedup on host CPU | 1.00× | 5.00× |" in text


def test_model_card_reports_top_1_for_classifier(sweep_directory, record_factory):
    text = render_card(sweep_directory, record_factory, record_factory.create_trial("t001"), task="classify")
    assert text.count("| top-1 accuracy, val |") == 1
    assert "mAP" not in text


def test_model_card_lists_dataset_warnings_and_omits_leaked_test_score(sweep_directory, record_factory):
    trial = record_factory.create_trial("t001")
    assert "The test split was not used" in render_card(sweep_directory, record_factory, trial)
    warnings = ("The test split is skipped: <b>.jpg",)
    text = render_card(
        sweep_directory, record_factory, trial, images={"train": 80, "val": 3}, dataset_warnings=warnings
    )
    assert "- The val split has only 3 images" in text
    assert r"- The test split is skipped: \<b\>.jpg" in text
    assert "The test split was not used" not in text
    assert "mAP50-95, test" not in text


@pytest.mark.parametrize(("evaluator", "has_test_score"), [(None, False), ("ultralytics 8.4.277", True)])
def test_unmeasured_release_reports_test_score_only_if_checked_for_leakage(
    sweep_directory, record_factory, evaluator, has_test_score
):
    sweep = update_dataset_summary(record_factory.create_sweep(evaluator=evaluator), dataset=None)
    text = render_card(sweep_directory, record_factory, record_factory.create_trial("t001"), **dict(sweep))
    assert ("mAP50-95, test" in text) == has_test_score
    assert ("The test split was not used" in text) == has_test_score
    assert ("The test split is omitted" in text) != has_test_score


def test_model_card_reports_input_shape_of_each_model(sweep_directory, record_factory):
    trial = record_factory.create_trial("t001").model_copy(update={"imgsz": (32, 64)})
    text = render_card(sweep_directory, record_factory, trial)
    assert "at 32 × 64 pixels (height × width)" in text
    assert "| Input, height × width | 64 × 64 | 32 × 64 |" in text


def test_model_card_lists_recall_and_the_threshold_that_restores_it(sweep_directory, record_factory):
    baseline, trial = (
        record_factory.create_detector_trial(
            name,
            0.8,
            10,
            {"ship": (100, 0.8, {0.905: 90}), "<b>|": (50, 0.8, true_positives)},
            [(150, found)],
        )
        for name, true_positives, found in (("base", {0.905: 40}, 130), ("t001", {0.905: 30, 0.105: 10}, 120))
    )
    text = render_card(sweep_directory, record_factory, trial, baseline)
    for expected in (
        "as `predict(conf=0.25)` runs",
        "**`conf=0.1` restores the base model's mean recall** for `model.pt`, at a mean precision of 0.850.",
        "| Base model | 1.000 | 0.850 | |\n",
        "| \\<b\\>\\| | 50 | 1.000 | 1.000 | 0.800 | 0.600 | 0.1 |\n| ship | 100 |",
        "| small | 0% | 150 | 0.867 | 0.800 |",
    ):
        assert expected in text
    assert "Restored at" not in render_card(sweep_directory, record_factory, trial, baseline, task="classify")
