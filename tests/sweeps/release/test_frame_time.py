from slimcore.export.exported_model import ExportedModel
from slimcore.latency.client import TargetClient, TargetUnreachableError
from sweeps.console.latency import format_frame_times
from tests.sweeps.release.helpers import run_release


def test_release_states_a_missing_frame_time_and_another_stock_precision(
    completed_sweep, output_directory, monkeypatch
):
    def measure_frame_time(*_):
        raise TargetUnreachableError("Connection closed.")

    get_stock_precision = ExportedModel.get_stock_precision

    def simulate_arm_cpu(exported_model):
        exported_model._latency_client.stock_precision = "fp32"
        assert get_stock_precision(exported_model) is None
        exported_model._latency_client.stock_precision = "fp16"
        return get_stock_precision(exported_model)

    monkeypatch.setattr(TargetClient, "measure_frame_time", measure_frame_time)
    monkeypatch.setattr(ExportedModel, "get_stock_precision", simulate_arm_cpu)
    released = run_release(completed_sweep, output_directory)
    artifact, card = released.artifacts[1], (output_directory / "MODEL_CARD.md").read_text()
    assert artifact.latency_ms > 0
    assert (artifact.frame_time, artifact.frame_time_error) == (None, "Connection closed.")
    assert "The frame time of `model.onnx` was not measured: Connection closed." in card
    assert format_frame_times(released) == ["Frame time of model.onnx: not measured. Connection closed."]
    assert "On host CPU, stock Ultralytics runs model.onnx in fp16" in card
