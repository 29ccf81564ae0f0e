# Caption-then-answer with small models. It is zero-shot only in that nothing is trained here:
# SmolVLM's own training data includes VQA datasets.
class_path: fusevqa.models.caption_then_answer.CaptionThenAnswer
init_args:
  strategy: stochastic
  captioner:
    name: HuggingFaceTB/SmolVLM-256M-Instruct
    prompt: Write a short caption for this photo.
    max_new_tokens: 40
    samples: 8  # The paper's 20 samples take twice as long for a small gain.
    one_view: true  # One 512-pixel view. SmolVLM's default is up to 17 tiles.
  answerer:
    name: google/flan-t5-base
    prompt: "Context: {caption}\nQuestion: {question}\nShort Answer:"
  # These three models are loaded only if the strategy or examples.shots requires them.
  tagger: {name: google/owlvit-base-patch32}
  summarizer: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
  examples: {shots: 0, name: google/siglip-base-patch16-224}
