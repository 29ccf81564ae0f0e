# A subset of VQAv2 on a CPU. The question conditions SigLIP 2's attention over image patches. All
# backbones are frozen, so encoder features are cached and only the fusion is trained.
data:
  name: vqav2
  batch_size: 128
model:
  vision: {name: google/siglip2-base-patch16-224, frozen: true}
  text: {name: google-bert/bert-base-uncased, frozen: true}
  decoder: {name: openai-community/gpt2, frozen: true}
  fusion:
    kind: grounded
    hidden_size: 2048
    photo_dropout: 0.6
    question_dropout: 0.3
    dropout: 0.3
    lr: 1.0e-3
scorer:
  epochs: 5
  members: 2
  lr: 7.0e-4
optimizer:
  weight_decay: 0.05
trainer:
  # The decoder stage trains only the prefix, so a few steps are enough.
  max_epochs: 1
  max_steps: 60
