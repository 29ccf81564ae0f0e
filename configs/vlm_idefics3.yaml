# Idefics3 answers directly. Its bf16 weights take 17 GB. Its training data includes VQAv2.
class_path: fusevqa.models.vlm.DirectVlm
init_args:
  model:
    name: HuggingFaceM4/Idefics3-8B-Llama3
    prompt: "{question}\nGive a very brief answer."
