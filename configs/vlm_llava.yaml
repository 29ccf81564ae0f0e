# LLaVA-1.6 answers directly. Its bf16 weights take 14 GB. Its training data includes VQAv2.
class_path: fusevqa.models.vlm.DirectVlm
init_args:
  model:
    name: llava-hf/llava-v1.6-vicuna-7b-hf
    prompt: "{question}\nAnswer the question using a single word or phrase."
