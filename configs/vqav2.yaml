# The recommended GPU recipe: ViT and BERT -> FC+ReLU -> GPT-2, with an answer classifier beside it.
# The fusion first warms up on cached features, and then all layers are trained.
# The effective batch size is 512, accumulated to fit a 16 GB GPU. With 40 GB or more, use:
#   --data.batch_size 512 --trainer.accumulate_grad_batches 1
data:
  name: vqav2
  batch_size: 128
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
  epochs: 2
  lr: 6.0e-4
optimizer:
  weight_decay: 0.05
trainer:
  max_epochs: 10
  accumulate_grad_batches: 4
