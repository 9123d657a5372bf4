import pytest

from tracking.analysis.artifact_latency import apply_artifact_latency, get_artifact_latency
from tracking.analysis.results_table import ResultsTable
from tracking.release_manifest import Artifact

TARGET = "host CPU"


def apply_release(record_factory, sweep_timings, release_timings, precision="fp32"):
    """Return the model card's rows and the artifact, for a sweep whose baseline takes 10 ms."""
    rows = ResultsTable.from_records(
        record_factory.create_sweep(),
        [record_factory.create_trial("base"), record_factory.create_trial("t001", timings=sweep_timings)],
    ).rows
    metrics = get_artifact_latency(release_timings[TARGET], 10, precision)
    artifact = Artifact(name="model.onnx", format="onnx", bytes=1, sha256={}, target=TARGET, **metrics)
    return apply_artifact_latency(rows, [artifact], sweep_timings[TARGET]), artifact


@pytest.mark.parametrize("sweep_ms", [(2, 22), (4.4, 22), (4.4, 10), (2.1, 10)])
def test_model_card_rows_and_artifact_have_same_speedup(record_factory, sweep_ms):
    (baseline, row), artifact = apply_release(
        record_factory, record_factory.create_timings(*sweep_ms), record_factory.create_timings(2)
    )
    assert row.speedup == artifact.speedup == baseline.latency_ms / row.latency_ms == 5
    assert row.latency_p95_ms == (pytest.approx(2.4) if sweep_ms == (2.1, 10) else None)


@pytest.mark.parametrize(("release_ms", "slowdown"), [((2, 22), 1), ((4.4, 22), 1), ((4.4, 10), 2.2)])
def test_disturbed_artifact_has_upper_bound_and_no_speedup(record_factory, release_ms, slowdown):
    timings = {
        TARGET: record_factory.create_timings(*release_ms)[TARGET].model_copy(update={"slowdown": slowdown})
    }
    (_, row), artifact = apply_release(record_factory, record_factory.create_timings(2), timings)
    assert (artifact.latency_ms, artifact.speedup, row.speedup) == (release_ms[0], None, 5)
    assert "upper bound" in artifact.conditions


def test_artifact_latency_on_faster_machine_is_not_scaled(record_factory):
    (baseline, row), artifact = apply_release(
        record_factory, record_factory.create_timings(2), record_factory.create_timings(1, baseline_ms=5)
    )
    assert (baseline.latency_ms, row.latency_ms, artifact.latency_ms, artifact.speedup) == (5, 1, 1, 5)


def test_artifact_with_other_precision_does_not_change_rows(record_factory):
    (_, row), artifact = apply_release(
        record_factory, record_factory.create_timings(2), record_factory.create_timings(1), precision="int8"
    )
    assert (row.speedup, artifact.speedup) == (5, 10)
