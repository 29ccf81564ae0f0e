# DAQUAR on a CPU. Most questions are about spatial relations, so patch_scores adds learned
# attention over image patches.
# The dataset has no val split: to tune hyperparameters, set --data.held_out_photos.
data:
  name: daquar
  batch_size: 128
  held_out_photos: 0
model:
  vision: {name: google/siglip2-base-patch16-224, frozen: true}
  text: {name: google-bert/bert-base-uncased, frozen: true}
  decoder: {name: openai-community/gpt2, frozen: true}
  fusion:
    kind: grounded
    listed_answers: 400
    patch_scores: true
    hidden_size: 1024
    photo_dropout: 0.5
    question_dropout: 0.3
    dropout: 0.3
    lr: 1.0e-3
scorer:
  epochs: 5
optimizer:
  weight_decay: 0.05
trainer:
  max_epochs: 1
