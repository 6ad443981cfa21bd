# Trains every layer, and publishes a candidate, which takes no traffic until it is promoted.
model: shapes
dataset: voc
loss:
  - { name: cross_entropy, ignore_index: 255 }
  - { name: dice, ignore_index: 255 }
optimizer:
  name: adamw
  lr: 1e-2
  groups: [{ match: encoder, lr: 3e-3 }]
schedule: { name: poly, warmup: 10 }
augment: { flip: horizontal, scale: [0.8, 1.25], rotate: 15, color: 0.2 }
epochs: 20
metric: mean_iou
early_stop: { patience: 3, min_delta: 0.002 }
publish: candidate
