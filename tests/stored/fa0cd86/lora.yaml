task: classification
data: {table: slides.csv}
model: {name: ./encoder, tune: lora, lora_rank: 2}
train: {epochs: 1, lr: 0.01}
