# Hippocampus MRI of the Medical Segmentation Decathlon (Task04), with the built-in 3D U-Net.
task: segmentation
data:
  table: ../../shared/data/hippocampus/cases.csv    # columns: image, mask, split
  labels: {1: anterior, 2: posterior}
  augment:
    flip: [2]    # left and right have the same classes here
    rotate: 5
    scale: 0.15
    noise: 0.1
    gamma: 0.2
    brightness: 0.2
    contrast: 0.2
    blur: 0
    low_resolution: 0
model:
  name: unet
  args: {widths: [16, 32, 64], deep_supervision: true}
train:
  epochs: 16
  optimizer: muon
  lr: 3e-3
  weight_decay: 0.2
  schedule: cosine
  warmup: 0.5
  precision: fastest
