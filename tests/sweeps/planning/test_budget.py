import pytest

from slimcore.config import duration
from sweeps.config.schema import read_settings
from sweeps.planning import resume
from sweeps.planning.deadline import Deadline
from sweeps.planning.preflight import run_preflight
from sweeps.planning.resources import NodeResources
from tracking.storage.sweep_directory import SweepDirectory


@pytest.fixture
def plan(trained_checkpoint_path, get_dataset_path):
    def create_plan(previous_sweep=None, node=NodeResources(cpus=2, gpus=0), **settings):  # noqa: B008
        settings = read_settings(
            None, {"model": trained_checkpoint_path, "data": get_dataset_path("detect"), **settings}
        )
        return run_preflight(settings, [node], previous_sweep)

    return create_plan


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("2h", 7200), ("1h30m", 5400), (" 1.5 Hours ", 5400), ("90 min", 5400), ("1d 1s", 86401)],
)
def test_parse_duration_accepts_common_notations(text, seconds):
    assert duration.parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "90", "2:30", "-1h", "0h", "1h30", "2 months", "1,5h"])
def test_parse_duration_rejects_ambiguous_text(text):
    with pytest.raises(ValueError, match="with a unit"):
        duration.parse_duration(text)


def test_deadline_rejects_a_trial_that_cannot_finish():
    deadline = Deadline("10m")
    assert deadline.can_start_trial()
    deadline.record_trial_duration(700)
    assert not deadline.can_start_trial()
    assert not deadline.is_expired()


def test_last_round_leaves_no_time_for_a_second_trial():
    deadline = Deadline("10m")
    assert not deadline.is_last_round()
    deadline.record_trial_duration(400)
    assert (deadline.can_start_trial(), deadline.is_last_round()) == (True, True)


def test_pick_is_extended_by_default_unless_the_sweep_began_without(plan, tmp_path):
    assert plan().settings.extend_pick
    for settings in ({"trials": 4}, {"finetune.epochs": 48}, {"search.ratio": [0.5, 0.7]}):
        assert not plan(**settings).settings.extend_pick
    previous_sweep = resume.write_sweep(SweepDirectory(tmp_path), plan(), None)
    assert plan(previous_sweep).settings.extend_pick
    del previous_sweep.settings["extend_pick"]
    assert not plan(previous_sweep).settings.extend_pick
    assert plan(previous_sweep, extend_pick=True).settings.extend_pick


def test_default_drafts_require_bisection_and_default_epochs(plan):
    assert (plan().report.trials, plan().report.drafts, plan().budget.draft_epochs) == (10, 2, 25)
    for settings in ({"trials": 4}, {"finetune.epochs": 48}, {"search.ratio": [0.5, 0.7]}, {"drafts": 0}):
        assert plan(**settings).report.drafts == 0


def test_time_limit_reduces_only_default_epochs_and_resume_keeps_them(plan, tmp_path):
    usual, hurried = plan().report, plan(time="45s")
    assert plan(time="9h").report.epochs == usual.epochs
    assert hurried.report.trials is None
    assert 1 < hurried.report.epochs["finetune"] < usual.epochs["finetune"]
    assert plan(time="45s", **{"finetune.epochs": 77}).report.epochs == {"sparse": 1, "finetune": 77}
    previous_sweep = resume.write_sweep(SweepDirectory(tmp_path), hurried, None)
    assert plan(previous_sweep, time="9h").report.epochs == hurried.report.epochs


def test_estimate_scales_with_trials_images_and_hardware(plan):
    usual = plan(trials=20, drafts=0).report.estimate
    assert plan(trials=40, drafts=0).report.estimate.seconds == pytest.approx(2 * usual.seconds)
    assert plan(trials=40).report.estimate.disk_bytes > usual.disk_bytes
    assert plan(imgsz=256).report.estimate.trial_seconds > 3 * usual.trial_seconds
    on_gpus = plan(imgsz=256, node=NodeResources(cpus=64, gpus=4)).report.estimate
    assert on_gpus.trial_seconds < plan(imgsz=256).report.estimate.trial_seconds / 2


def test_larger_input_size_reduces_trials_per_gpu(plan):
    node = NodeResources(cpus=32, gpus=1, query_gpu_memory_bytes=lambda: 8 << 30)
    shares = [plan(node=node, imgsz=side, **{"resources.gpus": "auto"}) for side in (64, 2048)]
    assert [each.report.allocation.gpus for each in shares] == [0.25, 1]


def test_gpu_estimate_depends_on_the_cuda_graph_and_on_sharing(plan):
    def estimate_cost(settings):
        node = NodeResources(cpus=16, gpus=1)
        return plan(node=node, trials=8, **{"finetune.epochs": 1000} | settings).report.estimate

    default, eager, shared = map(estimate_cost, ({}, {"train.cuda_graph": False}, {"resources.gpus": 0.5}))
    assert eager.trial_seconds > 3 * default.trial_seconds
    assert default.trial_seconds < shared.trial_seconds < 2 * default.trial_seconds
    assert shared.seconds < default.seconds
