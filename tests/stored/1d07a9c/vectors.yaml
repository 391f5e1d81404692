task: classification
data: {table: features.csv, features: file}
train: {epochs: 2}
