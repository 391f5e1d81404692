# RSNA screening mammograms: few cancers, scored per breast. Put this beside train.csv.
task: classification
data:
  table: train.csv
  image: "train_images/{patient_id}/{image_id}.dcm"
  label: cancer
  patient: patient_id
  score_by: [patient_id, laterality]
  background: skip                  # the air round the breast
  augment: {flip: true}
model: resnet18
train: {epochs: 5, images_per_step: 16, balance: true, schedule: cosine}
