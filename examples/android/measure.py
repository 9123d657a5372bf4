"""A `command` target for an Android device. It converts a model for LiteRT, and measures it over adb.

Run it with the Python that has slimsweep and its extra `litert`. docs/android.md has the setup.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from slimcore.export.conversion import convert_model

DEVICE_DIRECTORY = "/data/local/tmp"
MEAN_LATENCY_PATTERN = re.compile(r"Inference \(avg\): ([\d.e+]+)")
"""benchmark_model prints the mean in microseconds, such as `14575.2` or `1.2e+06`."""


def run_adb(*arguments: str) -> str:
    """Return adb's output, or exit with it if adb fails. ANDROID_SERIAL selects among several devices."""
    process = subprocess.run(["adb", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if process.returncode:
        sys.exit(f"adb {arguments[0]} failed: {process.stdout}")
    return process.stdout


def measure_mean_latency(device_path: str, benchmark_flags: list[str]) -> float:
    """Run benchmark_model once, and return its mean inference time in milliseconds."""
    command = [f"{DEVICE_DIRECTORY}/benchmark_model", f"--graph={device_path}", *benchmark_flags]
    output = run_adb("shell", shlex.join(command))
    match = MEAN_LATENCY_PATTERN.search(output)
    if match is None:
        sys.exit(f"benchmark_model printed no 'Inference (avg)': {output}")
    return float(match[1]) / 1000


def main() -> None:
    """Print one latency sample for each run of benchmark_model, which receives any unknown flags."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("onnx", type=Path)
    parser.add_argument("precision", choices=["fp32", "int8"])
    parser.add_argument("--repeats", type=int, default=5)
    arguments, benchmark_flags = parser.parse_known_args()
    content = convert_model(arguments.onnx, "litert", arguments.precision).files[".tflite"]
    device_path = f"{DEVICE_DIRECTORY}/slimsweep-{uuid.uuid4().hex}.tflite"
    with tempfile.TemporaryDirectory() as directory:
        local_path = Path(directory, "model.tflite")
        local_path.write_bytes(content)
        run_adb("push", str(local_path), device_path)
    try:
        samples = [measure_mean_latency(device_path, benchmark_flags) for _ in range(arguments.repeats)]
    finally:
        run_adb("shell", f"rm {device_path}")
    print(json.dumps({"latency_ms": samples}))


if __name__ == "__main__":
    main()
