"""Measures and runs a model with OpenCV's DNN module, as a slimsweep `command` target.

For another toolchain, replace `load_network` with its compiler and runtime. See docs/command-target.md.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np
import onnx

WARMUP_RUN_COUNT = 5
RUN_COUNT = 30

Network = Callable[[np.ndarray], Sequence[np.ndarray]]
"""Takes one RGB image as float32 in [0, 1], of shape (1, 3, height, width). Returns the ONNX outputs."""


def load_network(onnx_path: Path, thread_count: int) -> Network:
    cv2.setNumThreads(thread_count)
    network = cv2.dnn.readNetFromONNX(str(onnx_path))
    output_names = [output.name for output in onnx.load(onnx_path).graph.output]

    def run_network(image: np.ndarray) -> Sequence[np.ndarray]:
        network.setInput(image)
        return network.forward(output_names)

    return run_network


def print_latencies(network: Network, onnx_path: Path) -> None:
    dimensions = onnx.load(onnx_path).graph.input[0].type.tensor_type.shape.dim
    image = np.random.default_rng(0).random([dimension.dim_value for dimension in dimensions], np.float32)
    samples_ms = []
    for _ in range(WARMUP_RUN_COUNT + RUN_COUNT):
        start_time = time.perf_counter()
        network(image)
        samples_ms.append(1000 * (time.perf_counter() - start_time))
    print(json.dumps({"latency_ms": samples_ms[WARMUP_RUN_COUNT:]}))


def write_outputs(network: Network, inputs_path: Path, output_directory: Path) -> None:
    image_outputs = []
    for image in np.load(inputs_path):
        # A runtime may reuse its output buffers, so they are copied.
        image_outputs.append([output.copy() for output in network(image[None] / np.float32(255))])
    for index, outputs in enumerate(zip(*image_outputs, strict=True)):
        np.save(output_directory / f"output{index}.npy", np.concatenate(outputs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("onnx", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--infer", nargs=2, type=Path, metavar=("INPUTS", "OUTPUTS"))
    arguments = parser.parse_args()
    network = load_network(arguments.onnx, arguments.threads)
    if arguments.infer:
        write_outputs(network, *arguments.infer)
    else:
        print_latencies(network, arguments.onnx)


if __name__ == "__main__":
    main()
