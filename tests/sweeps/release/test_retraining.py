import shutil

import pytest

from slimcore.data.digest import compute_evaluation_digests
from slimcore.data.synthetic import generate
from slimcore.errors import SlimError
from slimcore.yolo.evaluator import get_evaluator_version
from tests.sweeps.release.helpers import replace_evaluator, run_release, update_sweep


def test_release_updates_stale_scores_before_selection(create_sweep, output_directory, expected_results):
    """With the stored scores, t002 exceeds the limit and every artifact would have a drop of 0.1."""
    completed_sweep = create_sweep(base_score=expected_results["score"] + 0.1, evaluator="ultralytics 8.0.0")
    unmeasured = run_release(completed_sweep, output_directory, unmeasured=True)
    assert (unmeasured.trial, unmeasured.evaluator) == ("t001", "ultralytics 8.0.0")
    released = run_release(completed_sweep, output_directory, overwrite=True)
    assert (released.trial, released.evaluator) == ("t002", get_evaluator_version())
    assert [artifact.map_drop for artifact in released.artifacts] == pytest.approx([0, 0], abs=1e-4)


@pytest.mark.parametrize(("trial_id", "message"), [("t9", "not a finished trial"), ("t004", "'failed'")])
def test_release_validates_trial_before_updating_stale_scores(
    create_sweep, output_directory, trial_id, message
):
    directory = create_sweep(evaluator="ultralytics 8.0.0")
    trials = directory.read_trials()
    with pytest.raises(SlimError, match=message):
        run_release(directory, output_directory, trial=trial_id)
    assert directory.read_trials() == trials


def test_release_explains_stale_scores_of_running_sweep(create_sweep, output_directory):
    directory = create_sweep(evaluator="ultralytics 8.0.0")
    with directory.lock(), pytest.raises(SlimError, match=r"another evaluator.* Wait") as raised:
        run_release(directory, output_directory)
    assert "--out" not in str(raised.value)
    assert not output_directory.exists()


def test_release_never_compares_scores_of_different_evaluators(completed_sweep, output_directory):
    completed_sweep.write_trial(replace_evaluator(completed_sweep.read_trials()[1], "ultralytics 8.0.0"))
    with pytest.raises(SlimError, match="different evaluators"):
        run_release(completed_sweep, output_directory, unmeasured=True)
    assert not output_directory.exists()
    assert run_release(completed_sweep, output_directory, trial="t001").row.map_drop == 0


def test_release_accepts_moved_dataset_and_rejects_modified_dataset(
    completed_sweep, output_directory, expected_results, tmp_path
):
    dataset_copy = shutil.copytree(expected_results["dataset"].root, tmp_path / "data")
    assert run_release(completed_sweep, output_directory, data=dataset_copy).artifacts[1].map_drop == 0
    (dataset_copy / "labels/val/00000.txt").write_text("")
    with pytest.raises(SlimError, match="other images or labels"):
        run_release(completed_sweep, output_directory, data=dataset_copy, overwrite=True)


@pytest.fixture
def grown_dataset(completed_sweep, expected_results, tmp_path):
    """A copy of the sweep's dataset with 16 more train images."""
    dataset = expected_results["dataset"]
    image_counts = {split: len(samples) for split, samples in dataset.splits.items()}
    update_sweep(completed_sweep, split_digests=compute_evaluation_digests(dataset), images=image_counts)
    root = shutil.copytree(dataset.root, tmp_path / "data")
    generate(tmp_path / "new", train=112, val=1, test=1)
    for file in tmp_path.glob("new/*/train/*"):
        if int(file.stem) >= 96:
            shutil.copy(file, root / file.relative_to(tmp_path / "new"))
    return root


def test_grown_train_split_keeps_stored_scores_and_val_must_match(
    completed_sweep, output_directory, grown_dataset
):
    released = run_release(completed_sweep, output_directory, data=grown_dataset)
    assert (released.trial, released.row.map_drop) == ("t001", pytest.approx(0.01))
    assert (
        "trained on 96 images. The release used a copy with 112"
        in (output_directory / "MODEL_CARD.md").read_text()
    )

    label_path = grown_dataset / "labels/val/00000.txt"
    lines = label_path.read_text().splitlines()
    label_path.write_text("\n".join([f"{lines[0].split()[0]} 0.5 0.5 0.2 0.2", *lines[1:]]))
    with pytest.raises(SlimError, match=r"val split of .* has other images or labels.*--base and --data"):
        run_release(completed_sweep, output_directory, data=grown_dataset, overwrite=True)


def test_changed_test_split_is_evaluated_without_changing_records(
    completed_sweep, output_directory, grown_dataset
):
    """Every trial stores the same model, so t002 qualifies only with new scores."""
    for file in grown_dataset.glob("*/test/00000.*"):
        file.unlink()
    trials = completed_sweep.read_trials()
    released = run_release(completed_sweep, output_directory, data=grown_dataset)
    assert (released.trial, released.row.map_drop, released.row.test_map_drop) == ("t002", 0, 0)
    assert completed_sweep.read_trials() == trials


def test_extra_finetune_trains_again_on_grown_train_split(completed_sweep, output_directory, grown_dataset):
    options = {"finetune_epochs": 1, "max_map_drop": 1, "overwrite": True}
    run_release(completed_sweep, output_directory, **options)
    progress_events = []
    run_release(
        completed_sweep, output_directory, data=grown_dataset, watch=progress_events.append, **options
    )
    assert len(progress_events) == 112 // 16 + 1
