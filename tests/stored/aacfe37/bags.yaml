task: mixed
data: {table: features.csv, features: file, targets: {label: classification}, time: months, event: dead, intervals: 2, bag: patient_id, covariates: [age]}
train: {epochs: 2}
