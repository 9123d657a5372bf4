"""The search over input shapes, from priors and under class limits, on simulated trials."""

import dataclasses
import math
import random
import statistics

import pytest
from optuna.trial import TrialState

from slimcore.image_size import count_pixels, get_height_width, parse_image_size
from slimcore.results import AccuracyMetrics, EvaluationResult, LatencyMeasurement, ModelSize, PruneReport
from sweeps.config.search_space import DEFAULT_SEARCH
from sweeps.search.space import SearchSpace
from sweeps.search.study import SweepSearch
from sweeps.search.trial_metrics import TrialMetrics
from tracking.limits import Limits
from tracking.records import PriorTrial, TrialRecord, WarmStart

BASE_IMGSZ = 256
BASE_SHAPE = "256x256"
SHAPES = (BASE_SHAPE, "160x256", "128x224", "96x160", "64x128", "64x96")
BASELINE_SCORE = 0.6
BASELINE_MS = 10
ENVIRONMENT = {"device": "", "runtime": "", "precision": "", "threads": 1}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    """A dataset of 16:9 frames. Its drop has another form than the search's model of it."""

    knee_ratio: float = 0.75
    """The ratio at which pruning alone loses 0.02."""
    knee_side: int = 160
    """The longer side at which fine-tuning alone loses 0.02."""
    noise: float = 0
    max_class_ratio: float = 1
    """Above this ratio the class `buoy` loses 0.15 more than the mean."""
    shapes: tuple[str, ...] = SHAPES

    def compute_drop(self, shape, ratio):
        longer_side = max(get_height_width(parse_image_size(shape)))
        shape_drop = 0.02 * (math.log(BASE_IMGSZ / longer_side) / math.log(BASE_IMGSZ / self.knee_side)) ** 2
        if not ratio:
            return 2 * shape_drop
        pruning_drop = 0.02 * ((1 - self.knee_ratio) / (1 - ratio)) ** 2
        return min(BASELINE_SCORE, shape_drop + pruning_drop * (1 + 20 * shape_drop) - 0.005)

    def compute_latency_ms(self, shape, ratio):
        return BASELINE_MS * (count_pixels(parse_image_size(shape)) / BASE_IMGSZ**2 * (1 - ratio)) ** 0.9

    def list_points(self):
        """Return the drop and the latency of every size."""
        sizes = [(shape, percent / 100) for shape in self.shapes for percent in (0, *range(30, 96))]
        return [(self.compute_drop(*size), self.compute_latency_ms(*size)) for size in sizes]

    def get_min_latency_ms(self, max_drop):
        return min(latency_ms for drop, latency_ms in self.list_points() if drop <= max_drop)

    def create_record(self, trial_id, settings, generator=None):
        shape, ratio = settings.get("imgsz", BASE_SHAPE), settings.get("ratio", 0)
        drop = self.compute_drop(shape, ratio) + (0.02 if settings.get("sparsity") else 0)
        score = BASELINE_SCORE - drop + (generator.gauss(0, self.noise) if generator else 0)
        per_class = (("ship", score), ("buoy", score - (0.15 if ratio > self.max_class_ratio else 0)))
        latency_ms = self.compute_latency_ms(shape, ratio)
        size = ModelSize(params=round(1e6 * (1 - ratio)), gflops=latency_ms)
        timings = {
            target: LatencyMeasurement(
                median_ms=factor * latency_ms,
                p95_ms=1.5 * factor * latency_ms,
                base_median_ms=factor * BASELINE_MS,
                runs=1,
                **ENVIRONMENT,
            )
            for target, factor in (("cpu", 1), ("pi", 4))
        }
        report = PruneReport(measure="flops", ratio_reached=ratio, safe_gamma=0, safe_ratio=0, layers=())
        val = AccuracyMetrics(map50=score, map50_95=score, per_class=per_class)
        return TrialRecord(
            id=trial_id,
            status="complete",
            settings=settings,
            started=0,
            prune=report if ratio else None,
            size=size,
            measures=EvaluationResult(val=val, **size.model_dump()),
            timings=timings,
        )

    def create_search(self, limits=None, dimensions=None, previous_trials=(), seed=0, **options):
        records = [self.create_record("base", {})]
        records += [self.create_record(f"base-{shape}", {"imgsz": shape}) for shape in self.shapes[1:]]
        dimensions = DEFAULT_SEARCH | (dimensions or {})
        if self.shapes != (BASE_SHAPE,):
            dimensions["imgsz"] = list(self.shapes)
        return SweepSearch(
            SearchSpace(dimensions, lambda _: 0.05),
            ("map50_95", "latency_ms"),
            TrialMetrics(records, "cpu", Limits(**limits or {}), imgsz=BASE_IMGSZ),
            previous_trials,
            seed=seed,
            **options,
        )

    def run_sweep(self, trial_count, *, slot_count=1, seed=0, **options):
        search, generator = self.create_search(seed=seed, **options), random.Random(seed)
        running, records = [], []
        for number in range(1, trial_count + slot_count):
            if number <= trial_count:
                running.append((f"t{number:03}", search.suggest_settings(f"t{number:03}")))
            if number >= slot_count:
                records.append(self.create_record(*running.pop(0), generator))
                search.tell(records[-1])
        return records


def get_drop(record):
    return BASELINE_SCORE - record.measures.val.map50_95


def get_latency_ms(record):
    return record.timings["cpu"].median_ms


def pick_record(records, max_drop):
    return min((record for record in records if get_drop(record) <= max_drop), key=get_latency_ms)


def create_warm_start(records, max_drop):
    trials = [
        PriorTrial(
            id=record.id,
            settings=record.settings,
            imgsz=parse_image_size(record.settings.get("imgsz", BASE_SHAPE)),
            draft_epochs=None,
            ratio_reached=record.prune.ratio_reached,
            map_drop=get_drop(record),
            speedup=BASELINE_MS / get_latency_ms(record),
            **record.size.model_dump(),
        )
        for record in records
    ]
    return WarmStart(
        source="runs/old", task="detect", best_trial=pick_record(records, max_drop).id, trials=trials
    )


@pytest.mark.parametrize("knee_ratio", [0.5, 0.75, 0.9])
@pytest.mark.parametrize("knee_side", [96, 160, 240])
@pytest.mark.parametrize("slot_count", [1, 2])
def test_ten_trials_come_close_to_the_best_shape_and_ratio(knee_ratio, knee_side, slot_count):
    workload = Workload(knee_ratio=knee_ratio, knee_side=knee_side)
    records = workload.run_sweep(10, slot_count=slot_count, limits={"max_map_drop": 0.02})
    assert get_latency_ms(pick_record(records, 0.02)) < 1.2 * workload.get_min_latency_ms(0.02)


def test_unpruned_scores_decide_the_first_trials_shape():
    first_shapes = [Workload(knee_side=side).run_sweep(1)[0].settings["imgsz"] for side in (250, 64)]
    assert first_shapes[0] == "160x256"
    assert first_shapes[1] in SHAPES[3:]


def test_recipe_stays_searched_along_with_the_shape():
    settings = [record.settings for record in Workload().run_sweep(10)]
    for name in ("sparsity", "schedule", "ratio", "align"):
        assert len({each[name] for each in settings}) > 1


def test_listed_ratios_are_each_tried_at_a_useful_shape():
    records = Workload(knee_side=250).run_sweep(3, dimensions={"ratio": [0.4, 0.6, 0.7]})
    assert [(record.settings["ratio"], record.settings["imgsz"]) for record in records] == [
        (ratio, "160x256") for ratio in (0.4, 0.6, 0.7)
    ]


def test_shape_whose_evaluation_failed_is_not_selected():
    search = Workload(knee_side=250).create_search()
    search.tell(TrialRecord(id="base-160x256", status="failed", started=0))
    assert search.suggest_settings("t001")["imgsz"] == BASE_SHAPE


@pytest.mark.parametrize("shapes", [SHAPES, (BASE_SHAPE,)])
@pytest.mark.parametrize(
    "limits",
    [
        {"max_latency_ms": 1.5},
        {"max_gflops": 1.5},
        {"max_latency_ms": {"pi": 6}},
        {"max_latency_p95_ms": 2.25},
    ],
)
def test_size_limit_alone_gives_the_most_accurate_model_that_fits(limits, shapes):
    """Each limit allows 1.5 ms on the first target. With a fixed shape, no such model is within 0.02."""
    workload = Workload(shapes=shapes)
    records = workload.run_sweep(6, limits=limits)
    fitting_records = [record for record in records if get_latency_ms(record) <= 1.5]
    min_drop = min(drop for drop, latency_ms in workload.list_points() if latency_ms <= 1.5)
    assert len(fitting_records) >= 4
    assert min(map(get_drop, fitting_records)) < 1.2 * min_drop + 0.002


def test_loose_latency_limit_spends_no_trial_on_speed():
    records = Workload(shapes=(BASE_SHAPE,)).run_sweep(9, limits={"max_latency_ms": 6})
    assert min(map(get_latency_ms, records)) > 5
    faster_records = Workload(shapes=(BASE_SHAPE,)).run_sweep(
        9, limits={"max_latency_ms": 6, "prefer": "speed"}
    )
    assert get_latency_ms(pick_record(faster_records, 0.02)) < 3.5


def test_parameter_limit_is_met_at_full_resolution():
    record = Workload().run_sweep(1, limits={"max_params": 300_000})[0]
    assert record.settings["imgsz"] in SHAPES[:2]
    assert 280_000 < record.size.params <= 300_000


@pytest.mark.parametrize("shapes", [SHAPES[:2], (BASE_SHAPE,)])
def test_class_limit_bounds_the_ratio_although_the_mean_drop_allows_more(shapes):
    workload = Workload(knee_ratio=0.9, max_class_ratio=0.6, shapes=shapes)
    records = workload.run_sweep(12, limits={"max_map_drop": 0.02, "max_class_drop": 0.1})
    ratios = [record.settings["ratio"] for record in records]
    assert max(ratio for ratio in ratios if ratio <= 0.6) > 0.54
    assert max(ratios[5:8]) < 0.7


def test_new_limits_become_constraints():
    workload = Workload(max_class_ratio=0.1, shapes=(BASE_SHAPE,))
    limits = {"max_latency_ms": {"pi": 30}, "max_latency_p95_ms": 20, "max_class_drop": 0.1}
    search = workload.create_search(limits, sampler="tpe")
    record = workload.create_record("t001", search.suggest_settings("t001"))
    search.tell(record)
    assert search.study.trials[0].constraints == pytest.approx(
        {
            "max_latency_ms[pi]": 4 * get_latency_ms(record) - 30,
            "max_latency_p95_ms": 1.5 * get_latency_ms(record) - 20,
            "class_limits": 1 + (get_drop(record) > 0.1),
        }
    )


@pytest.mark.parametrize("sampler", ["default", "tpe", "gp", "nsga2", "random"])
def test_warm_start_repeats_the_prior_pick_first_and_informs_any_sampler(sampler):
    workload = Workload()
    prior_records = workload.run_sweep(6)
    search = workload.create_search(warm_start=create_warm_start(prior_records, 0.01), sampler=sampler)
    first, second = search.suggest_settings("t001"), search.suggest_settings("t002")
    assert first == pick_record(prior_records, 0.01).settings != second
    assert len(search.study.get_trials(states=[TrialState.COMPLETE])) == 6


@pytest.mark.parametrize("shapes", [SHAPES, (BASE_SHAPE,)])
@pytest.mark.parametrize("new_knee_ratio", [0.7, 0.75, 0.8])
def test_three_warm_trials_match_ten_cold_ones(shapes, new_knee_ratio):
    options, slowdowns = {"limits": {"max_map_drop": 0.02}}, []
    prior_workload = Workload(shapes=shapes, noise=0.003)
    workload = dataclasses.replace(prior_workload, knee_ratio=new_knee_ratio)
    for seed in range(3):
        warm_start = create_warm_start(prior_workload.run_sweep(10, seed=seed, **options), 0.02)
        warm_records = workload.run_sweep(3, seed=seed + 10, warm_start=warm_start, **options)
        cold_records = workload.run_sweep(10, seed=seed + 20, **options)
        warm_ms, cold_ms = (get_latency_ms(pick_record(each, 0.02)) for each in (warm_records, cold_records))
        slowdowns.append(warm_ms / cold_ms)
    assert statistics.geometric_mean(slowdowns) < 1.1


def test_search_recovers_from_misleading_priors():
    options = {"limits": {"max_map_drop": 0.02}}
    warm_start = create_warm_start(Workload(knee_ratio=0.92).run_sweep(10, **options), 0.02)
    workload = Workload(knee_ratio=0.5)
    records = workload.run_sweep(8, warm_start=warm_start, **options)
    assert get_latency_ms(pick_record(records, 0.02)) < 1.25 * workload.get_min_latency_ms(0.02)


def test_pick_of_a_fixed_shape_sweep_is_repeated_without_its_padding():
    prior_records = Workload(shapes=(BASE_SHAPE,)).run_sweep(6)
    [record] = Workload().run_sweep(1, warm_start=create_warm_start(prior_records, 0.01))
    assert record.settings == pick_record(prior_records, 0.01).settings | {"imgsz": "160x256"}


def test_prior_settings_outside_the_space_become_the_nearest_ones():
    settings = {"sparsity": 0.011, "schedule": "step", "ratio": 0.9, "align": 64, "criterion": "gamma"}
    warm_start = create_warm_start([Workload().create_record("t001", settings)], 1)
    dimensions = {"ratio": {"low": 0.3, "high": 0.8}}
    [record] = Workload(shapes=(BASE_SHAPE,)).run_sweep(1, dimensions=dimensions, warm_start=warm_start)
    expected = {"sparsity": 0.03, "schedule": "step", "ratio": 0.8, "align": 32, "criterion": "fisher"}
    assert record.settings.items() >= expected.items()


def test_resumed_warm_sweep_keeps_its_priors_and_repeats_no_trial():
    workload = Workload()
    warm_start = create_warm_start(workload.run_sweep(6), 0.01)
    records = workload.run_sweep(2, warm_start=warm_start)
    search = workload.create_search(previous_trials=records, warm_start=warm_start)
    assert search.suggest_settings("t003") not in [record.settings for record in records]
    assert [bool(trial.user_attrs.get("is_prior")) for trial in search.study.trials].count(True) == 6


def test_extension_joins_the_study_and_no_trial_is_extended_twice():
    workload = Workload()
    record = workload.create_record(
        "t001", workload.create_search().suggest_settings("t001") | {"ratio": 0.5}
    )
    search = workload.create_search(previous_trials=[record])
    assert search.suggest_extension("t002") == record
    search.tell(record.model_copy(update={"id": "t002", "extends": "t001"}))
    assert [trial.state for trial in search.study.trials] == [TrialState.COMPLETE] * 2
    assert search.suggest_extension("t003") is None
