# VQA-RAD on a CPU. The test questions are about training images, so `memory` stores the training
# examples for retrieval.
# The dataset has no val split: to tune hyperparameters, set --data.held_out_photos.
data:
  name: vqa_rad
  batch_size: 64
  held_out_photos: 0
model:
  vision: {name: google/siglip2-base-patch16-224, frozen: true}
  text: {name: google-bert/bert-base-uncased, frozen: true}
  decoder: {name: openai-community/gpt2, frozen: true}
  fusion:
    kind: grounded
    listed_answers: 500
    memory: 3064
    hidden_size: 1024
    photo_dropout: 0.5
    question_dropout: 0.3
    dropout: 0.3
    lr: 1.0e-3
scorer:
  epochs: 12
optimizer:
  weight_decay: 0.05
trainer:
  max_epochs: 1
