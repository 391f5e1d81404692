task: segmentation
data:
  table: ../volumes.csv
  image: image
  features: null
  label: label
  time: null
  event: null
  censored: null
  intervals: 4
  targets: {}
  bag: null
  covariates: null
  mask: mask
  target: target
  labels: null
  regions:
    whole:
    - '1'
    - '2'
    - '4'
    core:
    - '1'
    - '4'
    enhancing:
    - '4'
  outside: background
  mask_axes: auto
  annotation_origin: auto
  where: {}
  repeats: refuse
  patient: null
  patient_pattern: null
  score_by: null
  split: null
  val_fraction: 0.2
  folds: null
  fold: 0
  nested: false
  mpp: null
  spacing: null
  source_mpp: null
  source_spacing: null
  orientation: null
  intensity: auto
  background: auto
  markers: keep
  side: null
  foreground: null
  crop: null
  crops: null
  crop_foreground: null
  patches: null
  augment: true
model:
  name: unet
  backbone: null
  args:
    widths:
    - 4
    - 4
  pretrained: false
  start_from: null
  patch: null
  tune: all
  lora_rank: 8
  standardize: false
  pooling: attention
  heads: 1
  pool_background: false
  batchnorm: train
  norm: null
  multiple: null
train:
  epochs: 12
  lr: 0.05
  backbone_lr: null
  backward_samples: null
  optimizer: sgd
  weight_decay: null
  schedule: constant
  warmup: 0
  clip: null
  patience: null
  freeze_epochs: 0
  balance: false
  class_weights: {}
  loss: null
  loss_args: {}
  deep_supervision: null
  batch_size: null
  images_per_step: 1
  seed: 0
  precision: auto
  hours: null
  tensorboard: false
  logger: null
  logger_args: {}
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
