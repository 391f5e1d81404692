task: segmentation
data: {table: pictures.csv, crop: 16, orientation: exif}
model: {args: {widths: [4, 4]}}
train: {epochs: 4}
