# Trains every layer, the pretrained ones gently, and publishes a candidate.
model: dino
dataset: digits
optimizer:
  name: adamw
  lr: 1e-3
  groups: [{ match: dinov2, lr: 1e-5 }]
schedule: { name: cosine, warmup: 10 }
augment: { scale: [0.9, 1.1], rotate: 10 }
batch_size: 32
epochs: 6
metric: accuracy
early_stop: { patience: 3 }
publish: candidate
