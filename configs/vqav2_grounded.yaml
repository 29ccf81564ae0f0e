# All of VQAv2 on a GPU: the grounded fusion on SigLIP 2's large towers. All backbones are frozen,
# so each image is encoded once, and the scorer's epochs run only the fusion.
# If the GPU runs out of memory, halve batch_size.
data:
  name: vqav2
  batch_size: 1024
  val_limit: 20000
model:
  vision: {name: google/siglip2-large-patch16-256, frozen: true}
  text: {name: google-bert/bert-base-uncased, frozen: true}
  decoder: {name: openai-community/gpt2, frozen: true}
  fusion:
    kind: grounded
    hidden_size: 3072
    listed_answers: 3000
    photo_dropout: 0.3
    question_dropout: 0.1
    dropout: 0.2
    lr: 1.0e-3
scorer:
  epochs: 5
optimizer:
  weight_decay: 0.05
trainer:
  # The decoder stage trains only the prefix, so a few steps are enough.
  max_epochs: 1
  max_steps: 100
