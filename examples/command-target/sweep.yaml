# A sweep for a runtime that slimsweep does not include: OpenCV's DNN module. With slimsweep's environment active:
#
#   slimsweep run examples/command-target/sweep.yaml --model best.pt --data data.yaml --out runs/opencv
#   slimsweep release runs/opencv --out release
targets:
  opencv:
    runtime: command
    provider: cpu # It uses this machine's cores, so training pauses while it measures.
    # The commands run in this file's directory.
    command: python3 run_opencv.py {onnx} --threads {threads}
    inference_command: python3 run_opencv.py {onnx} --threads {threads} --infer {inputs} {outputs}
    command_timeout: 300
