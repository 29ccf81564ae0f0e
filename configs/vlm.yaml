# SmolVLM-256M answers directly. Its training data includes VQAv2's train split.
class_path: fusevqa.models.vlm.DirectVlm
init_args:
  model:
    name: HuggingFaceTB/SmolVLM-256M-Instruct
    prompt: "{question}\nGive a very brief answer."
    one_view: true  # One 512-pixel view. SmolVLM's default is up to 17 tiles.
