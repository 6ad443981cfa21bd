# Gives the model new classes, and trains only its new last layer.
model: shapes
dataset: voc # a folder beside this file
head: { classes: [ground, disc, box] }
freeze: [encoder, decoder]
loss: { name: cross_entropy, ignore_index: 255 }
optimizer: { name: adamw, lr: 2e-2 }
epochs: 3
metric: mean_iou
