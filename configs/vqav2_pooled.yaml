# The standard baseline: pooled ViT and BERT vectors, concatenated -> FC+ReLU -> GPT-2, all trained.
# For a GPU. If it runs out of memory, halve batch_size and double accumulate_grad_batches.
data:
  name: vqav2
  batch_size: 256
model:
  vision: {name: google/vit-base-patch16-224, lr: 2.0e-5}
  text: {name: google-bert/bert-base-uncased, lr: 3.0e-5}
  decoder: {name: openai-community/gpt2, lr: 2.0e-4}
  fusion: {hidden_size: 3072, prefix_tokens: 2, lr: 5.0e-4}
trainer:
  max_epochs: 6
  accumulate_grad_batches: 1
