task: segmentation
data:
  table: ../slides.csv
  image: image
  label: label
  mask: '{image}.npy'
  target: target
  labels: null
  outside: background
  where: {}
  repeats: refuse
  patient: null
  patient_pattern: null
  score_by: null
  split: null
  val_fraction: 0.2
  folds: null
  fold: 0
  mpp: 2.0
  spacing: null
  source_mpp: null
  source_spacing: null
  intensity: auto
  background: auto
  foreground: null
  crop: null
  augment: true
model:
  name: unet
  args:
    widths:
    - 4
    - 4
  pretrained: false
  pooling: attention
  pool_background: false
  batchnorm: train
  norm: null
train:
  epochs: 4
  lr: 0.02
  optimizer: adamw
  weight_decay: null
  schedule: constant
  warmup: 0
  clip: null
  patience: null
  freeze_epochs: 0
  balance: false
  class_weights: {}
  images_per_step: 1
  seed: 0
  precision: auto
  hours: null
  tensorboard: false
  checkpoint_minutes: 15
translation:
  kind: paired
  loss: l1
  adversarial: null
  identity: 0.5
  critic_width: 64
memory:
  device: null
  host: null
  scratch: null
  tile: null
output: .
