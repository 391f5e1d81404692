task: translation
data: {table: pictures.csv}
model: {args: {width: 2, blocks: 1}}
train: {epochs: 2, lr: 0.05, optimizer: sgd}
