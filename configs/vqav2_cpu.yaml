# A subset of VQAv2 on a CPU. All backbones are frozen, so ViT and BERT features are cached.
# The teacher aligns those features with each other and with answer embeddings. It is used only
# during initialization.
data:
  name: vqav2
  batch_size: 128
model:
  vision: {name: google/vit-base-patch16-224, frozen: true}
  text: {name: google-bert/bert-base-uncased, frozen: true}
  decoder: {name: openai-community/gpt2, frozen: true}
  fusion:
    teacher: google/siglip2-base-patch16-224
    hidden_size: 3072
    photo_dropout: 0.5
    question_dropout: 0.2
    dropout: 0.3
    lr: 1.0e-3
scorer:
  epochs: 8
  min_steps: 600
  members: 3
  lr: 7.0e-4
optimizer:
  weight_decay: 0.05
trainer:
  # The decoder stage trains only the prefix, so a few steps are enough.
  max_epochs: 1
  max_steps: 60
