task: classification
data: {table: features.csv, features: file, folds: 2, fold: all}
train: {epochs: 1, lr: 0.01}
