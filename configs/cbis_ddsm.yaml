# CBIS-DDSM mammograms. The table has a row per lesion. Put this beside it.
task: classification
data:
  table: mass_case_description_train_set.csv
  image: image file path
  label: pathology
  labels: {BENIGN: benign, BENIGN_WITHOUT_CALLBACK: benign, MALIGNANT: malignant}
  repeats: highest                  # an image with any malignant lesion is malignant
  patient: patient_id
  background: skip
model: resnet18
train: {epochs: 20, images_per_step: 8, patience: 5}
