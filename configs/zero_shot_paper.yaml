# The models of "Tackling VQA with Pretrained Foundation Models without Further Training", with its
# best zero-shot strategy. The models are loaded one at a time. In bf16, Flan-T5-XXL takes 23 GB,
# and Llama 2, which is gated and is used only to summarize, takes 26 GB.
class_path: fusevqa.models.caption_then_answer.CaptionThenAnswer
init_args:
  strategy: stochastic
  captioner: {name: Salesforce/blip2-opt-2.7b-coco, samples: 20, top_k: 50}
  answerer:
    name: google/flan-t5-xxl
    prompt: "Context: {caption}\nQuestion: {question}\nShort Answer:"
    max_new_tokens: 5
  tagger: {name: google/owlvit-base-patch32, threshold: 0.4}
  summarizer: {name: meta-llama/Llama-2-13b-chat-hf, max_new_tokens: 256}
  examples: {shots: 0, by: question_and_photo, name: openai/clip-vit-base-patch16}
