# Slide classification with a foundation model on each patch. See docs/how-to/encoders.md.
task: classification
data: slides.csv        # columns: image, label, and optionally patient and split
model:
  name: uni2-h          # a preset, which also sets the patch size, the mpp and the normalisation
  tune: lora
  heads: 8
  standardize: true
train:
  epochs: 10
  images_per_step: 4
  schedule: cosine
  warmup: 1
