# From one stain to another, on registered pairs.
task: translation
data: pairs.csv         # columns: image, target
translation:
  kind: paired
  adversarial: 0.01     # as pix2pix; leave out for L1 alone
model: {name: generator, args: {width: 32, blocks: 6}}
train: {epochs: 50, schedule: cosine}
