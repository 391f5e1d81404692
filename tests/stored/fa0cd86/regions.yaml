task: segmentation
data: {table: volumes.csv, regions: {whole: [1, 2, 4], core: [1, 4], enhancing: [4]}}
model: {name: unet, args: {widths: [4, 4]}}
train: {epochs: 12, lr: 0.05, optimizer: sgd}
