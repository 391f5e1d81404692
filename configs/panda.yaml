# PANDA prostate biopsies: the ISUP grade, scored by quadratic kappa. Put this beside train.csv.
task: regression
data:
  table: train.csv
  image: "train_images/{image_id}.tiff"
  label: isup_grade
  mpp: 1.0
model: resnet18
train: {epochs: 15, images_per_step: 8, schedule: cosine, warmup: 1}
