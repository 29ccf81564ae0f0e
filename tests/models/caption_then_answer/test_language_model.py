import numpy as np
import pytest
import torch

from fusevqa.errors import InputError
from fusevqa.models.execution.fast_paths import find_generation_override
from tests.samples import CPU_WITHOUT_FAST_PATHS
from tests.tiny_baseline import build_system


def make_prompts(seed):
    rng = np.random.default_rng(seed)
    return ["".join(rng.choice(list("abc de"), length)) for length in (5, 40, 5, 17, 600, 1)]


@pytest.mark.parametrize("model_name", ["answerer", "summarizer"])  # T5, and Llama for chat
@pytest.mark.parametrize(("beams", "length_penalty"), [(1, 1), (5, -1), (5, 0), (5, 2)])
@pytest.mark.parametrize("seed", range(2))
def test_texts_match_unbatched_generate(
    baseline_config_path, model_name, beams, length_penalty, seed
):
    stage = build_system(
        f"{baseline_config_path},answerer.name={baseline_config_path.parent / model_name}"
    ).answerer
    model, prompts, is_chat = stage.load(), make_prompts(seed), model_name == "summarizer"
    kwargs = {"num_beams": beams, "length_penalty": length_penalty} if beams > 1 else {}
    expected = []
    for prompt in prompts:
        text = f"<start>[INST] {prompt} [/INST]" if is_chat else prompt
        input_ids = stage.tokenizer(text, add_special_tokens=not is_chat)["input_ids"]
        output_ids = model.generate(torch.tensor([input_ids]), max_new_tokens=5, **kwargs)[0]
        new_ids = output_ids[len(input_ids) :] if is_chat else output_ids
        expected.append(stage.tokenizer.decode(new_ids, skip_special_tokens=True).strip())
    assert len(set(expected)) > 1
    assert stage.generate_texts(model, prompts, beams, length_penalty) == expected


def test_fast_t5_applies_the_length_penalty_like_generate(baseline_config_path):
    stage = build_system(baseline_config_path).answerer
    reference_stage = build_system(baseline_config_path, hardware=CPU_WITHOUT_FAST_PATHS).answerer
    model, eos_token_id = stage.load(), stage.tokenizer.eos_token_id

    def boost_eos_logit(module, inputs, logits):
        """Random weights rarely generate EOS, so all answers would have the same length."""
        logits = 3 * logits
        noise = 4 * logits.std(-1, keepdim=True).mul(20).sin()
        eos_logits = logits.amax(-1, keepdim=True) + noise - 1
        return logits.index_copy(-1, torch.tensor([eos_token_id]), eos_logits)

    model.lm_head.register_forward_hook(boost_eos_logit)
    prompts = [prompt[:20] for seed in range(3) for prompt in make_prompts(seed)]
    texts = {penalty: stage.generate_texts(model, prompts, 5, penalty) for penalty in (0, -1)}
    for penalty, actual in texts.items():
        assert actual == reference_stage.generate_texts(model, prompts, 5, penalty)
    assert texts[0] != texts[-1]


def test_t5_generation_config_is_respected(baseline_config_path):
    stage = build_system(baseline_config_path).answerer
    reference_stage = build_system(baseline_config_path, hardware=CPU_WITHOUT_FAST_PATHS).answerer
    model, prompts = stage.load(), make_prompts(0)
    assert not find_generation_override(model)
    default_texts = stage.generate_texts(model, prompts)
    model.generation_config.suppress_tokens = list(range(0, model.config.vocab_size, 2))
    texts = stage.generate_texts(model, prompts)
    assert texts == reference_stage.generate_texts(model, prompts) != default_texts


def test_long_prompt_is_escaped_and_never_truncated(baseline_config_path):
    stage = build_system(baseline_config_path).answerer
    token_ids = stage.tokenize("x" * 3000 + " <end> why?")
    assert stage.tokenizer.decode(token_ids).endswith("x" * 3000 + " < end> why?<end>")
    with pytest.raises(InputError, match="limited to 8,192"):
        stage.tokenize("x" * 9000)
