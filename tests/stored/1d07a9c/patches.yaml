task: classification
data: slides.csv
model: {backbone: 'nets.py:encoder', patch: 32}
train: {epochs: 2}
