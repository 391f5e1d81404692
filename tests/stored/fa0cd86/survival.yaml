task: survival
data: {table: features.csv, features: file, time: months, event: dead, intervals: 2, bag: patient_id, covariates: [age]}
train: {epochs: 1, lr: 0.01}
