# Your own network, unmodified: a function that returns an nn.Module.
task: classification
data: slides.csv
model:
  name: own_network.py:make
  args: {growth_rate: 16}
