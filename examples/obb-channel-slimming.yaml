# Method 1 with its classic settings: channel slimming of YOLOv8-OBB.
#
#   slimsweep run examples/obb-channel-slimming.yaml --model best.pt --data data.yaml --out runs/obb

trials: 4
search:
  # Scaled to the number of training steps. The conventional 1e-3 assumes tens of thousands of steps.
  sparsity: auto
  schedule: linear
  ratio: {low: 0.4, high: 0.9}
  align: 8 # For the other classic rounding, use 4 here and `rounding: nearest` below.
  criterion: gamma
  mode: channels
  levels: keep
sparse:
  beta_factor: 10
prune:
  measure: channels
  rounding: up
  layer_cap: 0.9
finetune: {optimizer: adamw, lr: 0.002, distill: 0, augment: 1, echo: 1}
stop_early: false
