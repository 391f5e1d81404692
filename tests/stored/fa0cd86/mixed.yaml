task: mixed
data: {table: slides.csv, targets: {label: classification, ki67: regression}, time: months, event: dead, intervals: 2, covariates: [age]}
model: {backbone: 'nets.py:backbone'}
train: {epochs: 1, lr: 0.01}
