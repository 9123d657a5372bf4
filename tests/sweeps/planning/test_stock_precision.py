"""Preflight warns if stock Ultralytics computes in another precision than a target. Arm is simulated."""

from slimcore.latency.client import TargetClient
from sweeps.config.schema import read_settings
from sweeps.planning.preflight import run_preflight
from sweeps.planning.resources import NodeResources


def test_preflight_warns_only_for_a_float_target_in_another_precision(
    trained_checkpoint_path, get_dataset_path, monkeypatch, caplog
):
    send_request = TargetClient._send_request

    def simulate_arm_cpu(client, *arguments):
        response = send_request(client, *arguments)
        client.stock_precision = "fp16"
        return response

    monkeypatch.setattr(TargetClient, "_send_request", simulate_arm_cpu)
    targets = {"pi": {}, "half": {"precision": "fp16"}, "quantized": {"precision": "int8"}}
    overrides = {"model": trained_checkpoint_path, "data": get_dataset_path("detect"), "targets": targets}
    run_preflight(read_settings(None, overrides), [NodeResources(cpus=2, gpus=0)])
    [warning] = [message for message in caplog.messages if "stock Ultralytics" in message]
    assert warning.startswith("On pi, stock Ultralytics runs an exported model in fp16")
    assert warning.endswith("`precision: fp16`.")
