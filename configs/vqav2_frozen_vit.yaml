# Trains BERT and GPT-2. ViT is frozen, so each image's features are computed once and cached.
data:
  name: vqav2
  batch_size: 64
model:
  vision: {name: google/vit-base-patch16-224, frozen: true}
  text: {name: google-bert/bert-base-uncased, lr: 3.0e-5}
  decoder: {name: openai-community/gpt2, lr: 2.0e-4}
  fusion: {hidden_size: 3072, prefix_tokens: 2, photo_dropout: 0.5, lr: 5.0e-4}
trainer:
  max_epochs: 4
