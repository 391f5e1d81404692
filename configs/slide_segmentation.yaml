# Outlines from QuPath or ASAP, learnt by a U-Net with a pretrained encoder.
task: segmentation
data:
  table: slides.csv     # columns: image, mask. The mask cell of a normal slide is empty.
  labels: {Tumor: tumour, Stroma: background, Artefact: ignore}
  mpp: 2.0
  crop: false           # whole slides. Without this line, it trains on crops
model: resnet18
train: {epochs: 20, lr: 3e-4, schedule: cosine, class_weights: {tumour: 2}}
