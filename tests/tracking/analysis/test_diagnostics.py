import random

import pytest

from slimcore.results import AccuracyMetrics, Histogram
from tracking.analysis.diagnostics import (
    describe_class_regressions,
    is_sparsity_effective,
    list_dataset_warnings,
    list_sweep_diagnostics,
)
from tracking.analysis.importance import compute_importances
from tracking.analysis.results_table import ResultsTable


@pytest.fixture
def get_diagnostics(record_factory):
    def join_diagnostics(trials, **search):
        sweep = record_factory.create_sweep(settings={"search": search})
        trials = [record_factory.create_trial("base"), *trials]
        return " ".join(list_sweep_diagnostics(sweep, trials, ResultsTable.from_records(sweep, trials)))

    return join_diagnostics


@pytest.mark.parametrize(
    ("ratio", "ratio_reached", "score", "draft", "expected_advice"),
    [
        (0.79, 0.79, 0.8, None, "Raise search.ratio"),
        (0.79, 0.79, 0.7, None, None),
        (0.79, 0.6, 0.8, None, None),
        (0.6, 0.6, 0.8, None, None),
        (0.42, 0.42, 0.7, None, "Lower search.ratio"),
        (0.42, 0.42, 0.7, 5, None),
        (0.42, 0.42, 0.8, None, None),
    ],
)
@pytest.mark.parametrize("ratio_range", [{"low": 0.4, "high": 0.8}, [0.8, 0.4, 0.6]])
def test_diagnostics_report_narrow_ratio_range(
    record_factory, get_diagnostics, ratio_range, ratio, ratio_reached, score, draft, expected_advice
):
    trial = record_factory.create_trial(
        "t001",
        score,
        5,
        settings={"ratio": ratio},
        prune=record_factory.create_prune_report(ratio_reached=ratio_reached),
        draft=draft,
    )
    diagnostics = get_diagnostics([trial], ratio=ratio_range)
    if expected_advice:
        assert expected_advice in diagnostics
    else:
        assert not diagnostics


@pytest.mark.parametrize(
    ("best_sparsity", "is_reported"), [(0.09, True), (0.02, False), (0.00011, True), (0.5, False)]
)
def test_diagnostics_report_best_model_near_range_bound(
    record_factory, get_diagnostics, best_sparsity, is_reported
):
    trials = [
        record_factory.create_trial(f"t{n}", ms=2 + n, settings={"sparsity": 0.003 if n else best_sparsity})
        for n in range(6)
    ]
    assert (
        "Widen search.sparsity" in get_diagnostics(trials, sparsity={"low": 1e-4, "high": 0.1})
    ) == is_reported


@pytest.mark.parametrize(
    ("sparsity", "removed_gamma_fraction", "is_reported"),
    [(0.01, 0.3, True), (0.01, 0.2, False), (0, 0.5, False)],
)
def test_diagnostics_report_ineffective_sparsity(
    record_factory, get_diagnostics, sparsity, removed_gamma_fraction, is_reported
):
    trial = record_factory.create_trial(
        "t001",
        settings={"sparsity": sparsity},
        prune=record_factory.create_prune_report(removed_gamma_share=removed_gamma_fraction),
    )
    assert ("was ineffective" in get_diagnostics([trial])) == is_reported
    effective_trial = record_factory.create_trial(
        "t002", settings={"sparsity": 0.1}, prune=record_factory.create_prune_report(removed_gamma_share=0.01)
    )
    assert not get_diagnostics([trial, effective_trial])


@pytest.mark.parametrize("criterion", ["gamma", "fisher"])
@pytest.mark.parametrize(
    ("sparsity", "width", "counts", "expected"),
    [
        (1e-5, 0.5, (4, 2, 2, 2), False),
        (1e-5, 0.25, (2, 2, 1, 1, 1, 1, 1, 1), False),
        (0.01, 0.25, (6, 0, 0, 0, 0, 0, 1, 3), True),
        (0.01, 0.25, (4, 2, 2, 2), True),
        (0, 0.25, (4, 2, 2, 2), None),
    ],
)
def test_sparsity_is_evaluated_against_the_baseline(
    record_factory, criterion, sparsity, width, counts, expected
):
    baseline_gammas = Histogram(width=0.5, counts=(4, 2, 2, 2))
    measures = record_factory.create_trial("base").measures.model_copy(update={"gammas": baseline_gammas})
    trial = record_factory.create_trial(
        "t001",
        settings={"sparsity": sparsity, "criterion": criterion},
        prune=record_factory.create_prune_report(
            removed_gamma_share=0.05, gammas=Histogram(width=width, counts=counts)
        ),
    )
    assert is_sparsity_effective(trial, record_factory.create_trial("base", measures=measures)) is expected


@pytest.mark.parametrize(("counts", "is_reported"), [((1, 9), True), ((5, 5), False)])
def test_diagnostics_use_gamma_histograms_for_fisher_criterion(record_factory, counts, is_reported):
    baseline, sweep = record_factory.create_trial("base"), record_factory.create_sweep()
    measures = baseline.measures.model_copy(update={"gammas": Histogram(width=0.5, counts=(0, 10))})
    trial = record_factory.create_trial(
        "t001",
        settings={"sparsity": 0.01, "criterion": "fisher"},
        curves={"sparse": ()},
        prune=record_factory.create_prune_report(gammas=Histogram(width=0.5, counts=counts)),
    )
    trials = [record_factory.create_trial("base", measures=measures), trial]
    assert (
        bool(list_sweep_diagnostics(sweep, trials, ResultsTable.from_records(sweep, trials))) == is_reported
    )


@pytest.mark.parametrize(
    ("class_aps", "expected"),
    [
        ((0.8, 0.8, 0.71), "t001 loses 0.030 on average, but c loses 0.090 on its 7 objects."),
        ((0.9, 0.84, 0.75), "t001 gains 0.030 on average, but c loses 0.050 on its 7 objects."),
        ((0.8, 0.8, 0.77), None),
        ((0.7, 0.65, 0.6), None),
    ],
)
def test_describe_class_regressions_lists_drops_far_above_mean(record_factory, class_aps, expected):
    baseline, trial = (record_factory.create_trial(name, classes="abc") for name in ("base", "t001"))
    val = AccuracyMetrics(
        map50=1, map50_95=sum(class_aps) / 3, per_class=tuple(zip("abc", class_aps, strict=True))
    )
    trial = trial.model_copy(update={"measures": trial.measures.model_copy(update={"val": val})})
    assert (
        describe_class_regressions(record_factory.create_sweep(objects={"c": 7}), baseline, trial) == expected
    )


def test_importances_identify_dominant_setting_per_objective(record_factory):
    rng, trials = random.Random(0), []
    for number in range(40):
        settings = {"sparsity": 0, "schedule": rng.choice(["linear", "step"]), "ratio": rng.random()}
        settings |= {"align": rng.choice([8, 16, 32]), "levels": rng.choice(["keep", "stage"])}
        score = 0.5 + 0.2 * (settings["levels"] == "keep") + rng.gauss(0, 0.01)
        trials.append(
            record_factory.create_trial(f"t{number}", score, 10 - 9 * settings["ratio"], settings=settings)
        )
    rows = ResultsTable.from_records(record_factory.create_sweep(), trials).rows
    importances = compute_importances(rows)
    assert set(importances) == {"ratio", "align", "levels"}
    levels_accuracy_importance, _ = importances["levels"]
    _, ratio_latency_importance = importances["ratio"]
    assert min(levels_accuracy_importance, ratio_latency_importance) > 0.6
    assert compute_importances(rows[:4]) == {}


def test_importances_are_robust_to_outlier_in_small_sweep(record_factory):
    ratios = [0.74, 0.74, 0.78, 0.81, 0.84, 0.86, 0.9]
    trials = [
        record_factory.create_trial(
            f"t{n}", 0.8 - ratio**8 / 2, 10 - 10 * ratio, settings={"ratio": ratio, "align": 16 if n else 8}
        )
        for n, ratio in enumerate(ratios)
    ]
    rows = ResultsTable.from_records(record_factory.create_sweep(), trials).rows
    assert min(compute_importances(rows)["ratio"]) > 0.8


def test_importances_attribute_sparse_training_to_sparsity_not_schedule(record_factory):
    rng, trials = random.Random(0), []
    for number in range(30):
        settings = {"sparsity": rng.choice([0, 0.01, 0.02]), "schedule": rng.choice(["linear", "step"])}
        trials.append(
            record_factory.create_trial(
                f"t{number}", 0.5 + 0.1 * bool(settings["sparsity"]), settings=settings
            )
        )
    rows = ResultsTable.from_records(record_factory.create_sweep(), trials).rows
    accuracy_importance, _ = compute_importances(rows)["sparsity"]
    assert accuracy_importance > 0.9


@pytest.mark.parametrize(
    ("scores", "object_count", "is_reported"),
    [((0.8, 0.01, 0.0), 50, True), ((0.8, 0.5, 0.0), 50, False), ((0.8, 0.01, 0.0), 3, False)],
)
def test_dataset_warnings_report_possibly_swapped_class_ids(
    record_factory, scores, object_count, is_reported
):
    names = ("ship", "buoy", "raft")
    val = AccuracyMetrics(
        map50=0.5, map50_95=sum(scores) / 3, per_class=tuple(zip(names, scores, strict=True))
    )
    baseline = record_factory.create_trial("base")
    baseline = baseline.model_copy(update={"measures": baseline.measures.model_copy(update={"val": val})})
    sweep = record_factory.create_sweep(objects=dict.fromkeys(names, object_count))
    warnings = " ".join(list_dataset_warnings(sweep, baseline))
    assert ("near zero on the classes ['buoy', 'raft']" in warnings) == is_reported
