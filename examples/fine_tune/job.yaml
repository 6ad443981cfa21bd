model: shapes
dataset: pictures # a folder beside this file, with images/ and masks/
loss: cross_entropy + dice
optimizer: { name: adamw, lr: 5e-3 }
schedule: { name: cosine, warmup: 10 }
augment: { flip: [horizontal, vertical] }
batch_size: 8
epochs: 12
validation: 0.2
keep: best
metric: mean_iou
