task: classification
data: {table: pictures.csv}
model: {name: 'nets.py:careless'}
train: {epochs: 2, lr: 0.01}
