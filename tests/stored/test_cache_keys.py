"""The expected keys were computed by slimsweep 0.1.0. A sweep that it stored finds its stages by them."""

import pytest
from pydantic import create_model

from slimcore.config.stage_settings import (
    FinetuneSettings,
    FitSettings,
    PruneSettings,
    PruningScopeSettings,
    SparseSettings,
    TrainSettings,
)
from slimcore.latency.target import Target
from slimcore.results import Histogram, LayerChange, LayerLatencyModel, LevelChange, PruneReport
from sweeps.pipeline import cache_keys, stages
from sweeps.pipeline.cache import InputModelStage, LayerProbeStage, StageCacheEntry
from sweeps.release.extra_finetune import ExtraFinetuneStage
from tracking.storage.path import StoragePath

STAGE_TYPES = (
    InputModelStage,
    LayerProbeStage,
    ExtraFinetuneStage,
    *stages.BASELINE_STAGES,
    *stages.SEARCHED_TRIAL_STAGES,
)
TRAIN = TrainSettings(batch=8)
PRUNE = PruneSettings(exempt=("model.0",))
TIMES = LayerLatencyModel(block=16, rates=(0.001, 2e-8, 0.0, 1e-7, 3e-6), error=0.1)
REPORT = PruneReport(
    measure="latency",
    steps=(0.0, 0.25),
    safe_gamma=0.5,
    safe_ratio=0.9,
    gammas=Histogram(width=0.1, counts=(1, 2)),
    layers=(LayerChange(name="model.0", before=16, after=8),),
    levels=LevelChange(removed=("P5",), kept=("P3", "P4"), object_sizes=(4, 20)),
)
FORMAT_1_KEYS = {
    "input-d76ece7637b28ace": ["digest", 64],
    "probes-94577c34c72aecb5": [Target(ssh="pi"), 64],
    "batch-034db4a5f87d89ce": [TRAIN],
    "base-899d3a7b60adf29f": ["digest", FitSettings(), TRAIN],
    "survey-b9a6375b3e9a81f8": ["digest", 8],
    "sparse-868c6009dbba04ec": ["digest", SparseSettings(sparsity=0.01), PruningScopeSettings(), TRAIN],
    "levels-efe6946f885e23ed": ["digest", 0.5, PRUNE, TIMES, TRAIN],
    "prune-82c51240cd759c3b": ["digest", REPORT, (0.25, 0.3), PRUNE, None, TRAIN],
    "export-cd5d2900c56a9b6a": ["shape"],
    "finetune-134b989de7d85cc3": ["digest", FinetuneSettings(), TRAIN, "teacher"],
    "further-f01a4525c30b90e2": ["model.pt", 10],
}
CUDA_GRAPH_KEY = "finetune-95e49e6867009324"
"""The fine-tuning key above, with `cuda_graph: true`."""


@pytest.mark.parametrize("expected", FORMAT_1_KEYS)
def test_format_1_key_is_unchanged(expected, tmp_path):
    [stage_type] = [stage_type for stage_type in STAGE_TYPES if expected.startswith(f"{stage_type.name}-")]
    assert (
        StageCacheEntry.from_inputs(StoragePath.from_uri(tmp_path), stage_type, *FORMAT_1_KEYS[expected]).key
        == expected
    )


def test_new_field_changes_key_only_if_it_differs_from_its_default(monkeypatch):
    expected = cache_keys.compute_cache_keys(stages.BaselineTrainingStage, [FitSettings()])
    extended = create_model("Extended", __base__=FitSettings, warmup=(int, 3))
    monkeypatch.setitem(cache_keys._REQUIRED_FIELDS, extended, cache_keys._REQUIRED_FIELDS[FitSettings])
    assert cache_keys.compute_cache_keys(stages.BaselineTrainingStage, [extended()]) == expected
    assert cache_keys.compute_cache_keys(stages.BaselineTrainingStage, [extended(warmup=3)]) == expected
    assert cache_keys.compute_cache_keys(stages.BaselineTrainingStage, [extended(warmup=4)]) != expected


def test_gpu_paths_affect_no_key_and_echo_does():
    def compute_key(echo, **settings):
        inputs = [FinetuneSettings(echo=echo), TrainSettings(**settings)]
        return cache_keys.compute_cache_keys(stages.FinetuneStage, inputs)[0]

    assert compute_key(3) == compute_key(3, cuda_graph=False, augmentation="ultralytics") != compute_key(1)


@pytest.mark.parametrize("stored_key", ["finetune-134b989de7d85cc3", CUDA_GRAPH_KEY])
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_format_1_stage_is_found_with_resolved_echo_and_either_cuda_graph(stored_key, cuda_graph, tmp_path):
    (tmp_path / "stages" / stored_key).mkdir(parents=True)
    inputs = ["digest", FinetuneSettings(echo=3), TrainSettings(batch=8, cuda_graph=cuda_graph), "teacher"]
    assert (
        StageCacheEntry.from_inputs(StoragePath.from_uri(tmp_path), stages.FinetuneStage, *inputs).key
        == stored_key
    )
