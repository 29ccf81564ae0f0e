# The model of vqav2 on DAQUAR, which is small enough to train all layers on a CPU.
# The dataset has no val split: to tune hyperparameters, set --data.held_out_photos.
data:
  name: daquar
  batch_size: 64
  held_out_photos: 0
model:
  vision: {name: google/vit-base-patch16-224, lr: 2.0e-5}
  text: {name: google-bert/bert-base-uncased, lr: 3.0e-5}
  decoder: {name: openai-community/gpt2, lr: 2.0e-4}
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
  beams: 3
scorer:
  epochs: 6
  lr: 1.2e-3
optimizer:
  weight_decay: 0.05
trainer:
  max_epochs: 1
