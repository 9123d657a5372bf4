"""The interface that slimsweep 0.1.0 documented. Names may be added, but none may be removed or renamed.

MLflow's metric keys are the numeric fields of `ResultRow`.
"""

import inspect

import pytest
import typer
from pydantic import TypeAdapter

import slimsweep
from slimcore.data.summary import SplitSummary
from slimcore.latency.target import Target
from slimcore.results import AccuracyMetrics, EvaluationResult, LatencyMeasurement, PruneReport
from slimsweep.cli import app
from sweeps.config.schema import SweepSettings
from sweeps.planning.estimation import CostEstimate
from sweeps.planning.preflight import PreflightReport
from sweeps.planning.resources import TrialResources
from sweeps.release.options import ReleaseOptions
from tracking.analysis.result_row import ResultRow
from tracking.analysis.results_table import ResultsTable
from tracking.release_manifest import Artifact, Release

LIMITS = "max_map_drop max_latency_ms max_params max_gflops"
RELEASE_OPTIONS = "trial target finetune_epochs name alias data unmeasured trust_model tracking_uri"
TRAIN_SETTINGS = "batch accumulate precision cuda_graph seed"
SPARSE_SETTINGS = "epochs sparsity schedule beta_factor lr"
PRUNE_SETTINGS = (
    "mode keep_head exempt ratio measure align rounding criterion layer_cap layer_threshold levels"
)
FINETUNE_SETTINGS = "epochs lr optimizer augment distill echo"
TARGET_SETTINGS = "runtime provider precision threads ssh resource python"
STAGE_FLAGS = f"model data out imgsz device trust_model overwrite {TRAIN_SETTINGS}"
SWEEP_FLAGS = "model data trials time reference address set trust_model"

COMMAND_FLAGS = {
    "demo": "out",
    "check": f"{SWEEP_FLAGS} json",
    "run": f"{SWEEP_FLAGS} out {LIMITS}",
    "report": "",
    "ui": "port",
    "pick": f"target json {LIMITS}",
    "release": f"out format address overwrite {RELEASE_OPTIONS} {LIMITS}",
    "sparsify": f"{STAGE_FLAGS} {SPARSE_SETTINGS} mode keep_head exempt",
    "prune": f"{STAGE_FLAGS} {PRUNE_SETTINGS} json",
    "finetune": f"{STAGE_FLAGS} {FINETUNE_SETTINGS} teacher",
    "latency": f"target base address imgsz trust_model json {TARGET_SETTINGS}",
}
POSITIONAL_AND_KEYWORD_PARAMETERS = {
    "run": ("file", "model data trials time out address settings quiet"),
    "check": ("file", "model data trials time address settings"),
    "demo": ("out", ""),
    "results": ("folder", "target"),
    "pick": ("folder", "target"),
    "release": ("folder out", "formats address overwrite"),
    "report": ("folder", ""),
    "ui": ("folder", "port"),
    "retime": ("folder", "target address"),
    "sparsify": ("model data out", ""),
    "finetune": ("model data out", "teacher"),
    "prune": ("model out", "data"),
    "latency": ("model", "base"),
}
SECTION_KEYS = {
    "limits": LIMITS,
    "base": "epochs lr",
    "sparse": SPARSE_SETTINGS,
    "prune": PRUNE_SETTINGS,
    "finetune": FINETUNE_SETTINGS,
    "train": TRAIN_SETTINGS,
    "resources": "cpus gpus parallel",
    "tracking": "uri experiment",
}
MODEL_FIELDS = {
    SweepSettings: "model data references trust_model imgsz trials time drafts objectives search stop_early "
    "keep_intermediates targets",
    Target: f"{TARGET_SETTINGS} options",
    ReleaseOptions: RELEASE_OPTIONS,
    ResultsTable: "rows references metric target limits",
    ResultRow: "trial status settings epochs ratio_reached map50 map50_95 map_drop map_drop_noise "
    "test_map50_95 params gflops latency_ms latency_p95_ms speedup target pareto elsewhere weights reason "
    "reference",
    Release: "trial row metric why finetune_epochs class_names arguments versions artifacts "
    "files name version",
    Artifact: "name format bytes sha256 map50_95 map_drop latency_ms speedup target conditions",
    PreflightReport: "model task imgsz params gflops prunable_share whole_blocks references data_root splits "
    "notes targets epochs trials drafts time allocation estimate decoded_bytes",
    SplitSummary: "images objects backgrounds classes",
    TrialResources: "cpus gpus slots",
    CostEstimate: "seconds trial_seconds disk_bytes",
    EvaluationResult: "val test params gflops gammas marks",
    AccuracyMetrics: "map50 map50_95 per_class folds",
    PruneReport: "measure whole ratio ratio_reached steps safe_gamma safe_ratio removed_gamma_share gammas "
    "layers removed_blocks whole_blocks levels",
    LatencyMeasurement: "median_ms p95_ms base_median_ms runs device runtime precision threads power",
}


@pytest.mark.parametrize("command", COMMAND_FLAGS)
def test_command_keeps_its_flags(command):
    parameters = typer.main.get_command(app).commands[command].params
    expected = {f"--{name.replace('_', '-')}" for name in COMMAND_FLAGS[command].split()}
    assert expected <= {flag for parameter in parameters for flag in parameter.opts}


@pytest.mark.parametrize("name", POSITIONAL_AND_KEYWORD_PARAMETERS)
def test_function_keeps_its_parameters(name):
    positional, keywords = (names.split() for names in POSITIONAL_AND_KEYWORD_PARAMETERS[name])
    parameters = list(inspect.signature(getattr(slimsweep, name)).parameters)
    assert parameters[: len(positional)] == positional
    assert set(keywords) <= set(parameters)


@pytest.mark.parametrize("section", SECTION_KEYS)
def test_sweep_file_section_keeps_its_keys(section):
    section_type = SweepSettings.model_fields[section].annotation
    assert set(SECTION_KEYS[section].split()) <= section_type.model_fields.keys()


@pytest.mark.parametrize("model", MODEL_FIELDS, ids=lambda model: model.__name__)
def test_model_keeps_its_attributes_and_json_keys(model):
    expected = set(MODEL_FIELDS[model].split())
    assert expected <= {*getattr(model, "model_fields", ()), *inspect.get_annotations(model)}
    assert expected <= TypeAdapter(model).json_schema(mode="serialization")["properties"].keys()


def test_table_keeps_its_properties():
    table = ResultsTable(rows=(), metric="mAP50-95", target="host CPU")
    assert (table.front, table.base) == ([], None)
