import math
import statistics

import pytest
from optuna.samplers import GPSampler, NSGAIISampler, RandomSampler, TPESampler
from optuna.trial import TrialState

from slimcore.results import AccuracyMetrics, EvaluationResult, LatencyMeasurement, ModelSize, PruneReport
from sweeps.config.search_space import DEFAULT_SEARCH
from sweeps.search.sampler import BisectionSampler
from sweeps.search.space import SearchSpace
from sweeps.search.study import STARTUP_TRIAL_COUNT, SweepSearch
from sweeps.search.trial_metrics import TrialMetrics
from tracking.analysis.optuna_study import create_study
from tracking.limits import Limits
from tracking.records import TrialRecord, drop_inactive_params

FULL_STRENGTH_SPARSITY = {"constant": 0.04, "linear": 0.06, "cosine": 0.05, "step": 0.055}
SAMPLER_CLASSES = {
    "default": BisectionSampler,
    "tpe": TPESampler,
    "gp": GPSampler,
    "nsga2": NSGAIISampler,
    "random": RandomSampler,
}


def create_record(trial_id, settings, accuracy=0.5, status="complete", **fields):
    gflops = 1 - settings.get("ratio", 0)
    measures = EvaluationResult(
        val=AccuracyMetrics(map50=accuracy, map50_95=accuracy), params=1, gflops=gflops
    )
    return TrialRecord(id=trial_id, status=status, settings=settings, started=0, measures=measures, **fields)


def create_timings(latency_ms):
    environment = {"device": "", "runtime": "", "precision": "", "threads": 1}
    measurement = LatencyMeasurement(
        median_ms=latency_ms, p95_ms=10, base_median_ms=10, runs=1, **environment
    )
    return {"cpu": measurement}


def create_prune_report(ratio_reached):
    return PruneReport(measure="flops", ratio_reached=ratio_reached, safe_gamma=0, safe_ratio=0, layers=())


def create_search(
    previous_trials=(),
    seed=0,
    startup_trial_count=STARTUP_TRIAL_COUNT,
    limits=(),
    baseline=None,
    sampler="default",
    **dimensions,
):
    baseline = baseline or create_record("base", {}, size=ModelSize(params=1, gflops=1))
    return SweepSearch(
        SearchSpace(DEFAULT_SEARCH | dimensions, FULL_STRENGTH_SPARSITY.get),
        ("map50_95", "latency_ms"),
        TrialMetrics([baseline], "cpu", Limits(**dict(limits)), imgsz=64),
        previous_trials,
        seed=seed,
        startup_trial_count=startup_trial_count,
        sampler=sampler,
    )


def run_trials(search, count, get_accuracy=lambda _: 0.5, first_number=1):
    records = []
    for number in range(first_number, first_number + count):
        settings = search.suggest_settings(f"t{number}")
        records.append(create_record(f"t{number}", settings, get_accuracy(settings)))
        search.tell(records[-1])
    return records


def create_accuracy_curve(knee_ratio):
    """Return an mAP function that is 0.02 below the baseline at `knee_ratio`, and lower with any sparsity."""

    def get_accuracy(settings):
        pruning_drop = 0.02 * ((1 - knee_ratio) / (1 - settings["ratio"])) ** 2
        return 0.5 - pruning_drop - (0.03 if settings["sparsity"] else 0)

    return get_accuracy


def get_max_ratio(records, min_accuracy):
    return max(each.settings["ratio"] for each in records if each.measures.val.map50_95 >= min_accuracy)


def count_distinct_models(trial_settings):
    return len({frozenset(drop_inactive_params(settings).items()) for settings in trial_settings})


@pytest.mark.parametrize("knee_ratio", [0.4, 0.6, 0.75, 0.85, 0.92])
def test_bisection_converges_on_default_target_drop_in_nine_trials(knee_ratio):
    records = run_trials(create_search(), 9, create_accuracy_curve(knee_ratio))
    assert (1 - get_max_ratio(records, 0.48)) / (1 - knee_ratio) < 1.18


def test_default_space_varies_sparsity_schedule_ratio_and_align():
    settings = [record.settings for record in run_trials(create_search(), 9, create_accuracy_curve(0.8))]
    assert (settings[0]["sparsity"], settings[0]["align"]) == (0, 16)
    for name in ("sparsity", "schedule", "ratio", "align"):
        assert len({each[name] for each in settings}) > 1
    gamma_settings = create_search(criterion="gamma").suggest_settings("t1")
    assert gamma_settings["sparsity"] == 0.8 * FULL_STRENGTH_SPARSITY["linear"]


@pytest.mark.parametrize("ratio", [0.5, DEFAULT_SEARCH["ratio"]])
def test_sampler_starts_with_default_params_and_covers_every_choice(ratio):
    search = create_search(ratio=ratio, levels=["keep", "heads", "stage"])
    settings = [record.settings for record in run_trials(search, 9, create_accuracy_curve(0.8))]
    assert [settings[0][name] for name in ("levels", "sparsity", "align")] == ["stage", 0, 16]
    assert len({each["levels"] for each in settings}) == len({each["align"] for each in settings}) == 3


def test_bisection_converges_with_eight_concurrent_trials():
    search, get_accuracy = create_search(startup_trial_count=8), create_accuracy_curve(0.72)
    running, records = [], []
    for number in range(32):
        running.append((f"t{number}", search.suggest_settings(f"t{number}")))
        if len(running) == 8:
            trial_id, settings = running.pop(0)
            records.append(create_record(trial_id, settings, get_accuracy(settings)))
            search.tell(records[-1])
    assert (1 - get_max_ratio(records, 0.48)) / (1 - 0.72) < 1.1


def test_better_exploration_trial_becomes_incumbent():
    records = run_trials(create_search(), 4, lambda settings: 0.5 if settings["align"] == 8 else 0.1)
    assert [record.settings["align"] for record in records] == [16, 16, 8, 8]


def test_bisection_targets_explicit_max_map_drop():
    records = run_trials(create_search(limits={"max_map_drop": 0.002}), 9, create_accuracy_curve(0.87))
    assert (1 - get_max_ratio(records, 0.498)) / (0.13 * 10**0.5) < 1.1


@pytest.mark.parametrize("exponent", [0.7, 1, 2])
def test_bisection_approaches_size_limit_without_repeated_violations(exponent):
    """No ratio within the limit meets the target drop, and FLOPs are not proportional to the ratio."""
    search, gflops = create_search(limits={"max_gflops": 0.2}), []
    for number in range(16):
        settings = search.suggest_settings(f"t{number}")
        gflops.append((1 - settings["ratio"]) ** exponent)
        status = "complete" if gflops[-1] <= 0.2 else "stopped"
        fields = {
            "prune": create_prune_report(settings["ratio"]),
            "size": ModelSize(params=1, gflops=gflops[-1]),
        }
        search.tell(create_record(f"t{number}", settings, 0.3 * gflops[-1], status, **fields))
    assert sum(value > 0.2 for value in gflops) <= 1
    assert any(0.18 < value <= 0.2 for value in gflops[:3])


def test_suggestion_avoids_recipe_with_running_sparse_stage():
    search = create_search(criterion="gamma")
    first, second = search.suggest_settings("t1"), search.suggest_settings("t2")
    assert (first["sparsity"], first["schedule"]) != (second["sparsity"], second["schedule"])


@pytest.mark.parametrize(("map_drop", "expected_direction"), [(0.01, 1), (0.04, 0), (0.2, -1)])
def test_draft_drop_raises_repeats_or_lowers_the_ratio(map_drop, expected_direction):
    search = create_search()
    high_settings, low_settings = search.suggest_settings("t1"), search.suggest_settings("t2")
    search.tell(create_record("t1", high_settings, 0.5 - map_drop, draft=5))
    search.tell(create_record("t2", low_settings, 0.5, draft=5))
    step = search.suggest_settings("t3")["ratio"] - high_settings["ratio"]
    assert (math.copysign(1, step) if step else 0) == expected_direction
    assert search.study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED]) == []


def test_latency_limit_sets_the_ratio_after_baseline_latency_arrives():
    search = create_search(limits={"max_latency_ms": 1})
    search.refresh_trials({"base": create_record("base", {}, timings=create_timings(10))}.get)
    assert search.suggest_settings("t1")["ratio"] == pytest.approx(0.903)


def test_result_reported_before_baseline_evaluation_becomes_complete():
    search = create_search(baseline=TrialRecord(id="base", status="running", started=0))
    search.tell(create_record("t1", search.suggest_settings("t1")))
    search.suggest_settings("t2")
    search.tell(create_record("base", {}))
    assert len(search.study.get_trials(states=[TrialState.COMPLETE])) == 1


def test_simultaneous_suggestions_have_distinct_settings_and_spread_ratios():
    search = create_search(startup_trial_count=32)
    suggestions = [search.suggest_settings(f"t{number}") for number in range(32)]
    assert len({tuple(settings.values()) for settings in suggestions}) == 32
    assert len({settings["ratio"] for settings in suggestions}) >= 8


def test_saturated_ratio_bounds_the_bisection():
    search = create_search()
    search.tell(create_record("t1", search.suggest_settings("t1"), 0.3, prune=create_prune_report(0.6)))
    assert max(search.suggest_settings(trial_id)["ratio"] for trial_id in ("t2", "t3", "t4")) < 0.6


def test_tpe_fallback_prefers_the_best_choice_within_twelve_trials():
    """One alignment in three raises mAP, at no cost in latency."""

    def get_accuracy(settings):
        return (0.5 if settings["align"] == 16 else 0) + 0.3 * (1 - settings["ratio"])

    def measure_best_choice_fraction(seed):
        records = run_trials(create_search(seed=seed, ratio=[0.3, 0.5, 0.7, 0.8, 0.9]), 12, get_accuracy)
        return statistics.mean(record.settings["align"] == 16 for record in records[STARTUP_TRIAL_COUNT:])

    assert statistics.mean(map(measure_best_choice_fraction, range(8))) > 0.5


@pytest.mark.parametrize("previous_count", [2, 6])
def test_resumed_study_contains_previous_trials_and_repeats_none(previous_count):
    previous_records = run_trials(create_search(startup_trial_count=4), previous_count)
    resumed = create_search(previous_records, startup_trial_count=4)
    records = previous_records + run_trials(resumed, 5, first_number=previous_count + 1)
    assert len(resumed.study.get_trials(states=[TrialState.COMPLETE])) == previous_count + 5
    assert len({tuple(record.settings.values()) for record in records}) == previous_count + 5


def test_resumed_study_excludes_trials_outside_a_narrowed_space():
    previous_records = run_trials(create_search(startup_trial_count=4, ratio=[0.4, 0.6, 0.8, 0.95]), 4)
    resumed = create_search(previous_records, ratio={"low": 0.5, "high": 0.9}, align=[8, 16, 32, 64])
    assert [trial.params["ratio"] for trial in resumed.study.trials] == [0.6, 0.8]
    assert 0.5 <= resumed.suggest_settings("t5")["ratio"] <= 0.9


def test_excluded_trial_is_not_repeated_through_an_inactive_setting():
    fixed = {"sparsity": 0.0, "ratio": 0.5, "align": [8, 16]}
    previous_records = run_trials(create_search(schedule="step", **fixed), 1)
    resumed = create_search(previous_records, schedule="linear", **fixed)
    assert resumed.study.trials == []
    assert resumed.suggest_settings("t2")["align"] != previous_records[0].settings["align"]


@pytest.mark.parametrize("sampler", SAMPLER_CLASSES)
def test_small_grid_is_covered_before_it_is_exhausted(sampler):
    modes = ["no_shortcuts", "channels", "layers", "combined"]
    dimensions = {"sparsity": 0.01, "schedule": "linear", "ratio": 0.5, "align": [8, 16], "mode": modes}
    search = create_search(sampler=sampler, **dimensions)
    records = run_trials(search, 8)
    assert len({(record.settings["align"], record.settings["mode"]) for record in records}) == 8
    assert not search.is_exhausted
    search.suggest_settings("t9")
    assert search.is_exhausted


@pytest.mark.parametrize("sampler", SAMPLER_CLASSES)
def test_single_point_space_is_exhausted_by_one_trial(sampler):
    search = create_search(sampler=sampler, sparsity=0.0, schedule="linear", ratio=0.5, align=8)
    (record,) = run_trials(search, 1)
    assert search.suggest_settings("t2") == record.settings
    assert search.is_exhausted


def test_latency_objective_is_flops_until_measured_and_absent_for_a_failure():
    search = create_search(startup_trial_count=4, ratio=[0.5, 0.6, 0.7])
    unmeasured = create_record("t1", search.suggest_settings("t1"))
    search.tell(unmeasured)
    search.tell(create_record("t2", search.suggest_settings("t2"), timings=create_timings(2.5)))
    search.tell(create_record("t3", search.suggest_settings("t3"), status="failed"))
    assert [trial.values for trial in search.study.trials] == [[0.5, -1], [0.5, -2], None]

    search.tell(unmeasured.model_copy(update={"timings": create_timings(1.25)}))
    assert search.study.trials[0].values == [0.5, -3]


def test_sparsity_range_is_logarithmic_and_align_range_is_integer():
    dimensions = {"ratio": 0.5, "sparsity": {"low": 1e-5, "high": 0.1}, "align": {"low": 1, "high": 9}}
    records = run_trials(create_search(startup_trial_count=4, **dimensions), 4)
    assert [record.settings["sparsity"] for record in records] == [3.2e-5, 3.2e-4, 3.2e-3, 3.2e-2]
    assert [record.settings["align"] for record in records] == [2, 4, 6, 8]


def test_study_states_follow_record_statuses_across_resume_and_retry():
    search, records = create_search(), []
    for index, status in enumerate(["complete", "stopped", "failed", "running"]):
        records.append(create_record(f"t{index}", search.suggest_settings(f"t{index}"), status=status))
        search.tell(records[-1])
    resumed = create_search(records)
    for study in (search.study, resumed.study):
        assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED", "FAIL", "RUNNING"]

    for status in ("running", "complete"):
        resumed.tell(records[2].model_copy(update={"status": status}))
        assert resumed.study.trials[2].state.name == status.upper()
    assert len(resumed.study.trials) == 4


def test_non_finite_map_fails_the_trial():
    search = create_search()
    run_trials(search, 2, lambda _: math.nan)
    assert [trial.state for trial in search.study.trials] == [TrialState.FAIL] * 2


def test_explicit_limits_become_constraints():
    baseline = create_record("base", {}, timings=create_timings(10))
    search = create_search(baseline=baseline, limits={"max_latency_ms": 4, "max_map_drop": 0.05})
    search.tell(create_record("t1", search.suggest_settings("t1"), 0.4, timings=create_timings(3)))
    search.tell(create_record("t2", search.suggest_settings("t2"), 0.5, "stopped", timings=create_timings(5)))
    first, second = search.study.trials
    assert first.constraints == pytest.approx({"max_latency_ms": -1, "max_map_drop": 0.05})
    assert second.constraints["max_latency_ms"] == pytest.approx(1)
    assert search.study.best_trials == []

    unconstrained = create_search()
    run_trials(unconstrained, 1)
    assert unconstrained.study.trials[0].constraints == {}


@pytest.mark.parametrize("sampler", SAMPLER_CLASSES)
def test_sampler_resumes_another_samplers_trials_and_runs_concurrently_within_limits(sampler):
    limits = {"max_gflops": 0.5, "max_map_drop": 0.02}
    records = run_trials(create_search(limits=limits), 7, create_accuracy_curve(0.7))
    records[-1] = records[-1].model_copy(update={"status": "stopped"})
    search = create_search(records, sampler=sampler, limits=limits)
    assert type(search.study.sampler) is SAMPLER_CLASSES[sampler]

    suggestions = [search.suggest_settings(f"t{number}") for number in (8, 9)]
    search.tell(create_record("t8", suggestions[0]))
    assert count_distinct_models([record.settings for record in records] + suggestions) == 9
    assert min(settings["ratio"] for settings in suggestions) >= 0.5
    assert [trial.state.name for trial in search.study.trials[6:]] == ["PRUNED", "COMPLETE", "RUNNING"]


def test_nsga2_selects_parents_from_previous_trials():
    search = create_search(run_trials(create_search(), STARTUP_TRIAL_COUNT), sampler="nsga2")
    search.suggest_settings("t7")
    sampler, study = search.study.sampler, search.study
    assert sampler.get_trial_generation(study, study.trials[-1]) == 1
    assert len(sampler.get_parent_population(study, 1)) == STARTUP_TRIAL_COUNT


def test_bisection_sampler_reads_trials_from_a_plain_study():
    search = create_search()
    run_trials(search, 4, create_accuracy_curve(0.8))
    space = SearchSpace(DEFAULT_SEARCH, FULL_STRENGTH_SPARSITY.get)
    sampler = BisectionSampler(space, limits=Limits(), startup_trial_count=STARTUP_TRIAL_COUNT)
    study = create_study(search.study.metric_names, sampler=sampler)
    study.add_trials(search.study.trials)
    assert space.to_settings(study.ask(space.distributions).params) == search.suggest_settings("t5")


@pytest.mark.parametrize(("interleaved_baseline_ms", "expected_ms"), [(10, 4), (20, 5)])
def test_study_uses_flops_in_place_of_a_disturbed_latency(interleaved_baseline_ms, expected_ms):
    search = create_search(baseline=create_record("base", {}, timings=create_timings(10)), ratio=0.5)
    measurement = create_timings(4)["cpu"].model_copy(update={"base_median_ms": interleaved_baseline_ms})
    search.tell(create_record("t1", search.suggest_settings("t1"), timings={"cpu": measurement}))
    assert search.study.trials[-1].user_attrs["latency_ms"] == pytest.approx(expected_ms)
