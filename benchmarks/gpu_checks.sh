#!/usr/bin/env bash
# Run every check that needs a GPU, from the project's root. A second call resumes the benchmarks.
#
#   benchmarks/gpu_checks.sh DATA_YAML IMGSZ OUTPUT_DIRECTORY
set -euo pipefail
data=$1 imgsz=$2 output_directory=$3
mkdir -p "$output_directory"

python3 benchmarks/gpu_sweep.py --model yolo11n.yaml --imgsz "$imgsz" --data "$data" --json "$output_directory/sweep.json"
python3 -m pytest -n 4 --dist=load tests/slimcore/training/test_cuda.py tests/sweeps/test_cuda_sweep.py
python3 benchmarks/train.py --model yolov8n.yaml --imgsz 640 --data "$data" --json "$output_directory/speed.json"
python3 benchmarks/train.py --model "$output_directory/sweep.work/base.pt" --data "$data" --measure accuracy \
  --epochs 8 --jobs 6 --json "$output_directory/accuracy.json"
