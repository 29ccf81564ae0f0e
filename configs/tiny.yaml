# Tiny randomly initialized backbones for debugging: a run takes seconds and needs no network.
data:
  name: null  # easy-VQA, or VQAv2 when --data.root is given
  batch_size: 32
  train_limit: 20000
  val_limit: 2000
model:
  vision: {name: "random:tiny", lr: 1.0e-3}
  text: {name: "random:tiny", lr: 1.0e-3}
  decoder: {name: "random:tiny", lr: 1.0e-2}
  fusion: {hidden_size: 64, lr: 3.0e-3}
trainer:
  max_steps: 50
