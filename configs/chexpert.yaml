# CheXpert chest X-rays: 14 findings. Put this beside train.csv.
task: classification
data:
  table: train.csv
  image: "../{Path}"                # the paths start with the name of the table's own folder
  patient_pattern: 'patient\d+'
  label:
    - No Finding
    - Enlarged Cardiomediastinum
    - Cardiomegaly
    - Lung Opacity
    - Lung Lesion
    - Edema
    - Consolidation
    - Pneumonia
    - Atelectasis
    - Pneumothorax
    - Pleural Effusion
    - Pleural Other
    - Fracture
    - Support Devices
  labels: {-1: ignore, "": 0}       # uncertain is left out, and unmentioned is absent
model: resnet18
train: {epochs: 3, images_per_step: 16}
