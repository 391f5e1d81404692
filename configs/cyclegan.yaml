# From one stain to another, without pairs.
task: translation
data: pairs.csv         # columns: image, target. They need not match, nor be equally long.
translation: {kind: unpaired}
model: {name: generator, args: {width: 64, blocks: 9}}
train: {epochs: 100, schedule: cosine}
