# Slide classification with a pretrained ResNet-18. Every key is in docs/reference/config.md.
task: classification
data:
  table: slides.csv     # columns: image, label, and optionally patient and split
  mpp: 1.0              # µm per pixel; leave out to train at the median of the slides
model:
  name: resnet18
  pooling: attention
train:
  epochs: 10
  images_per_step: 4    # gradients are averaged over this many slides
# memory:
#   device: 20GB        # by default, a share of what is free
