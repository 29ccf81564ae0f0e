# For `make run`: a subset of easy-VQA, which needs no download.
# Its images are 64 pixels wide, so ViT runs at that resolution. Only the fusion is trained.
data:
  name: easy_vqa
  batch_size: 48
  train_limit: 28000
  val_limit: 300
model:
  vision: {name: google/vit-base-patch16-224, frozen: true, image_size: 64}
  text: {name: google-bert/bert-base-uncased, frozen: true}
  decoder: {name: openai-community/gpt2, frozen: true}
  fusion: {product: 256, hidden_size: 512, prefix_tokens: 2, lr: 2.0e-3}
trainer:
  max_epochs: 1
