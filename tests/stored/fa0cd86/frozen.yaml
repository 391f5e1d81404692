task: regression
data: {table: slides.csv, label: ki67}
model: {backbone: 'nets.py:backbone', tune: none, standardize: true}
train: {epochs: 1, lr: 0.01}
