task: classification
data: slides.csv
model: {backbone: 'nets.py:encoder', patch: 32, tune: none}
train: {epochs: 2}
