task: segmentation
data: {table: pictures.csv, crop: 16, crops: 2}
model: {name: unet, args: {widths: [4, 4]}, norm: instance}
train: {epochs: 12, lr: 0.02}
