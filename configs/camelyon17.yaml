# CAMELYON17 lymph nodes: metastasis or not, for each slide. Put this beside stage_labels.csv.
task: classification
data:
  table: stage_labels.csv
  where: {patient: "*.tif"}         # the .zip rows are whole patients
  image: "images/{patient}"
  patient_pattern: 'patient_\d+'    # the id is inside the file's name
  label: stage
  labels: {negative: negative, itc: negative, micro: positive, macro: positive}
  mpp: 2.0
model: {name: resnet18, pooling: max}
train: {epochs: 20, freeze_epochs: 1}
