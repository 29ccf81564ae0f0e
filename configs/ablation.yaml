# Compares fusions in minutes: the warm-up of vqav2, on DAQUAR, scored on held-out images.
# The answer classifier trains on cached features, and GPT-2 runs only to validate.
data:
  name: daquar
  batch_size: 64
  held_out_photos: 200
model:
  vision: {name: google/vit-base-patch16-224, frozen: true}
  text: {name: google-bert/bert-base-uncased, frozen: true}
  decoder: {name: openai-community/gpt2, frozen: true, lr: 2.0e-4}
  fusion:
    kind: attention
    word_embeddings: true
    classifier: true
    listed_answers: 1000
    hidden_size: 1024
    photo_dropout: 0.5
    question_dropout: 0.2
    dropout: 0.3
    lr: 2.0e-4
scorer:
  epochs: 6
  lr: 6.0e-4
optimizer:
  weight_decay: 0.05
trainer:
  max_steps: 1
