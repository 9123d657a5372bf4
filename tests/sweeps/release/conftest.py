"""A release is built from stored records and registered in MLflow, so it uses `tracking`'s fixtures."""

# ruff: noqa: F811 (the fixtures here request the imported ones)

import pytest

from slimcore.latency.target import Target
from slimcore.yolo.evaluator import get_evaluator_version
from tests.sweeps.release.helpers import IMAGE, replace_evaluator, store_file
from tests.tracking.conftest import (  # noqa: F401
    empty_database,
    free_port,
    mlflow_directory,
    mlflow_server_uri,
    record_factory,
    sweep_directory,
)


@pytest.fixture(scope="session")
def expected_results(trained_checkpoint_path, get_dataset_path, cpu, tmp_path_factory):
    """The trained detector's dataset, ONNX export, val score, output and benchmark environment."""
    import torch

    from slimcore.api import load_model_and_dataset
    from slimcore.latency.client import TargetClient
    from slimcore.yolo.export import export_onnx
    from slimcore.yolo.validation import evaluate_accuracy

    model, dataset = load_model_and_dataset(
        trained_checkpoint_path, get_dataset_path("detect"), imgsz=None, trust_model=False
    )
    onnx_path = tmp_path_factory.mktemp("expected") / "base.onnx"
    export_onnx(model.model, onnx_path, 64)
    return {
        "dataset": dataset,
        "export": onnx_path.read_bytes(),
        "score": evaluate_accuracy(model, dataset, "val", cpu).map50_95,
        "output": model.model(torch.from_numpy(IMAGE))[0].detach().numpy(),
        "conditions": TargetClient(Target()).conditions.model_dump(),
    }


@pytest.fixture
def create_sweep(mlflow_directory, record_factory, expected_results, trained_checkpoint_path, monkeypatch):
    """A factory for sweeps whose trials all store the trained detector, with synthetic metrics."""
    monkeypatch.setattr("slimcore.latency.client.BENCHMARK_DURATION_S", 0.05)
    files = {
        "weights": store_file(
            mlflow_directory, "finetune-0", "model.pt", trained_checkpoint_path.read_bytes()
        ),
        "onnx": store_file(mlflow_directory, "export-0", "model.onnx", expected_results["export"]),
    }

    def create_sweep(base_score=expected_results["score"], conditions=(), evaluator=None, **targets):
        settings = {"targets": {"host CPU": {}} | targets, "finetune": {"epochs": 4}, "train": {"batch": 16}}
        data = {
            "data": str(expected_results["dataset"].source),
            "data_digest": expected_results["dataset"].digest,
        }
        names = tuple(settings["targets"])
        mlflow_directory.write_sweep(
            record_factory.create_sweep(name="ships/2: v1", settings=settings, targets=names, **data)
        )
        for name, drop, latency_ms in [("base", 0, 10), ("t001", 0.01, 5), ("t002", 0.05, 2)]:
            measurement = record_factory.create_timings(latency_ms)["host CPU"].model_copy(
                update=dict(conditions)
            )
            trial = record_factory.create_trial(
                name, base_score - drop, timings=dict.fromkeys(names, measurement), **files
            )
            mlflow_directory.write_trial(replace_evaluator(trial, evaluator or get_evaluator_version()))
        mlflow_directory.write_trial(record_factory.create_unfinished_trial("t004", "failed"))
        return mlflow_directory

    return create_sweep


@pytest.fixture
def completed_sweep(create_sweep):
    return create_sweep()


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "release"


@pytest.fixture
def predict():
    import mlflow

    def predict_registered_model(uri, released):
        mlflow.set_tracking_uri(uri)
        model = mlflow.pyfunc.load_model(f"models:/{released.name}/{released.version}")
        return model.predict({"images": IMAGE})["output0"]

    yield predict_registered_model
    mlflow.set_tracking_uri(None)
