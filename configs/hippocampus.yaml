# Hippocampus MRI of the Medical Segmentation Decathlon (Task04), with the built-in 3D U-Net.
task: segmentation
data:
  table: ../../shared/data/hippocampus/cases.csv    # columns: image, mask, split
  labels: {1: anterior, 2: posterior}
  augment: {rotate: 0, scale: 0, gamma: 0.2}
model:
  name: unet
  args: {widths: [16, 32, 64]}
train: {epochs: 5, lr: 3e-3, schedule: cosine, warmup: 0.2}
