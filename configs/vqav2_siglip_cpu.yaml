# A subset of VQAv2 on a CPU. SigLIP's two towers replace ViT and BERT. They are frozen, so their
# features are cached and stay aligned, and `match` gives the fusion their cosine similarity.
data:
  name: vqav2
  batch_size: 64
model:
  vision: {name: google/siglip-base-patch16-224, frozen: true}
  text: {name: google/siglip-base-patch16-224, frozen: true}
  decoder: {name: openai-community/gpt2, lr: 2.0e-4}
  fusion: {match: true, photo_dropout: 0.5, question_dropout: 0.3, dropout: 0.3, lr: 5.0e-4}
trainer:
  max_epochs: 10
