# Method 2 with its classic settings: channels and layers of YOLOv3, by two criteria, in all four modes.
#
#   slimsweep run examples/yolov3-pedestrians.yaml --data people.yaml --out runs/people

model: yolov3.yaml # Trained from scratch. Pass --model best.pt to use a trained checkpoint.
trials: 4
search:
  sparsity: auto
  schedule: linear
  ratio: 0.5
  align: 8
  criterion: gamma_weights
  mode: [no_shortcuts, channels, layers, combined]
  levels: keep
sparse:
  beta_factor: 0 # This method penalizes only γ.
prune:
  measure: channels
  layer_threshold: 0.5
finetune: {optimizer: adamw, lr: 0.002, distill: 0, augment: 1, echo: 1}
stop_early: false
