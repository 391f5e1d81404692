task: classification
data: slides.csv
model: {backbone: 'nets.py:backbone'}
train: {epochs: 2}
