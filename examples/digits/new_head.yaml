# Trains only the new last layer.
model: dino
dataset: digits # a folder beside this file
freeze: dinov2
optimizer: { name: adamw, lr: 2e-3 }
batch_size: 32
epochs: 2
metric: accuracy
