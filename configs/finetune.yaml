# Fine-tunes on a custom dataset: set --data.root. Only the fusion is trained, and the dataset's
# answers are added to the classifier's vocabulary. Set --init_from to start from another model.
init_from: starter
data:
  name: custom
  batch_size: auto
  held_out_photos: auto
model:
  vision: {name: google/siglip2-base-patch16-224, frozen: true}
  text: {name: google-bert/bert-base-uncased, frozen: true}
  decoder: {name: openai-community/gpt2, frozen: true}
  fusion:
    kind: grounded
    hidden_size: 2048
    photo_dropout: 0.5
    question_dropout: 0.3
    dropout: 0.3
    lr: 1.0e-3
scorer:
  epochs: auto
optimizer:
  weight_decay: 0.05
trainer:
  max_epochs: auto
  # Validate only at the end: a few dozen held-out questions are too noisy to select an epoch.
  check_val_every_n_epoch: 1000
