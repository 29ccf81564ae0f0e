"""Compares pretrained models' probabilities with transformers running one question at a time."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from fusevqa.data.batches import Batch
from fusevqa.errors import InputError
from fusevqa.models.ranking.ranker import CHAT_CHOICE_TEMPLATES
from fusevqa.models.stage import ImagePrompts
from fusevqa.models.vlm.preprocessing import load_processor
from tests.samples import CPU_WITHOUT_FAST_PATHS
from tests.tiny_baseline import (
    EOS_TOKEN_IDS,
    build_system,
    save_blip_vqa,
    save_vilt,
    save_vlm,
    write_random_images,
)

CHOICES = ("no", "not")  # None of their tokens is in `EOS_TOKEN_IDS`.
MAX_NEW_TOKENS = 4


@pytest.fixture
def batch(tmp_path):
    images = write_random_images(tmp_path, [(40, 90), (70, 70)])
    return Batch(images, [0, 0, 1], ["Why?", "What is on the table?", "Why?"], [""] * 3)


def score_output(model, inputs, eos_token_ids, forced_ids=(), **kwargs):
    """Return the log-probability of the generated answer, or of `forced_ids` followed by EOS."""
    if forced_ids:
        allowed_tokens = iter([*([token_id] for token_id in forced_ids), eos_token_ids])
        kwargs["prefix_allowed_tokens_fn"] = lambda *_: next(allowed_tokens)
    output = model.generate(
        **inputs,
        max_new_tokens=len(forced_ids) + 1 if forced_ids else MAX_NEW_TOKENS,
        return_dict_in_generate=True,
        output_logits=True,
        **kwargs,
    )
    if "num_beams" in kwargs:
        scores = tuple(logits.log_softmax(dim=1) for logits in output.logits)
        steps = model.compute_transition_scores(output.sequences, scores, output.beam_indices)
        return steps.sum().item()
    steps = torch.cat(output.logits).log_softmax(dim=1)
    return steps[range(len(steps)), output.sequences[0, -len(steps) :]].sum().item()


def score_choices(model, inputs, eos_token_ids, tokenizer, templates):
    def score_text(text):
        forced_ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        assert set(forced_ids).isdisjoint(eos_token_ids)
        return score_output(model, inputs, eos_token_ids, forced_ids)

    scores = {}
    for choice in CHOICES:
        cases = choice, choice.capitalize()
        texts = [template.format(case) for template in templates for case in cases]
        scores[choice] = np.logaddexp.reduce(list(map(score_text, texts)))
    return scores


def assert_scores_match(systems, batch, answer_scores, choice_scores):
    """Check all answers, the first question's top 3, and the last question's choices."""
    top_k_scores = []
    for system in systems:
        (answers,) = system.answer([batch])
        actual = [math.log(answer.confidence) for answer in answers]
        assert actual == pytest.approx(answer_scores, abs=2e-3)

        ((top_k, _, choices),) = system.rank([replace(batch, choices=[(), (), CHOICES])], 3)
        actual = {choice: choice.log_probability for choice in choices}
        assert actual == pytest.approx(choice_scores, rel=1e-3)
        assert sum(choice.confidence for choice in choices) == pytest.approx(1)
        assert choices[0] == max(choice_scores, key=choice_scores.get)

        scores = {str(answer): answer.log_probability for answer in top_k}
        assert list(scores.values()) == sorted(scores.values(), reverse=True)
        top_k_scores.append(scores)
    assert all(scores == pytest.approx(top_k_scores[0], abs=2e-3) for scores in top_k_scores)


def build_system_variants(spec):
    return [
        build_system(spec),
        build_system(spec, batch_size=3),
        build_system(spec, hardware=CPU_WITHOUT_FAST_PATHS),
    ]


def test_blip_scores_match_transformers(tmp_path, batch):
    path = save_blip_vqa(tmp_path / "blip")
    systems = build_system_variants(f"{path},model.max_new_tokens={MAX_NEW_TOKENS}")
    model, processor = systems[0].model.load(), load_processor(str(path))
    samples = [
        processor(images=image.open(), text=question, return_tensors="pt")
        for image, question in batch.get_image_questions()
    ]
    answer_scores = [score_output(model, inputs, [0]) for inputs in samples]
    choice_scores = score_choices(model, samples[-1], [0], processor.tokenizer, ["{}"])
    assert_scores_match(systems, batch, answer_scores, choice_scores)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "blip2_opt", "blip2_t5"])
def test_vlm_scores_match_transformers(tmp_path, batch, family):
    path = save_vlm(tmp_path / "vlm", family)
    systems = build_system_variants(f"{path},model.max_new_tokens={MAX_NEW_TOKENS}")
    vlm = systems[0].model
    model, preprocessor = vlm.load(), vlm.preprocessor
    samples = [
        preprocessor.encode_prompts([ImagePrompts(image, [vlm.prompt.format(question=question)])])
        for image, question in batch.get_image_questions()
    ]
    answer_scores = [score_output(model, inputs, EOS_TOKEN_IDS) for inputs in samples]
    choice_scores = score_choices(
        model, samples[-1], EOS_TOKEN_IDS, preprocessor.tokenizer, CHAT_CHOICE_TEMPLATES
    )
    assert_scores_match(systems, batch, answer_scores, choice_scores)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "beams"), [("answerer", 1), ("answerer", 5), ("summarizer", 5)])
def test_caption_baseline_scores_match_transformers(baseline_config_path, batch, name, beams):
    model_path = baseline_config_path.parent / name
    systems = build_system_variants(
        f"{baseline_config_path},strategy=no_caption,answerer.name={model_path},"
        f"answerer.beams={beams},answerer.max_new_tokens={MAX_NEW_TOKENS}"
    )
    stage, template = systems[0].answerer, systems[0].options.prompt
    model = stage.load()
    prompts = [template.format(caption="", question=question) for question in batch.questions]
    samples = [{"input_ids": torch.tensor([stage.tokenize(prompt)])} for prompt in prompts]
    kwargs = {"num_beams": beams, "length_penalty": -1} if beams > 1 else {}
    answer_scores = [score_output(model, inputs, [0], **kwargs) for inputs in samples]
    choice_scores = score_choices(model, samples[-1], [0], stage.tokenizer, CHAT_CHOICE_TEMPLATES)
    assert_scores_match(systems, batch, answer_scores, choice_scores)


def test_generation_constraints_do_not_affect_choice_scores(baseline_config_path, batch, tmp_path):
    model_path = shutil.copytree(baseline_config_path.parent / "answerer", tmp_path / "answerer")

    def compute_choice_scores():
        spec = f"{baseline_config_path},strategy=no_caption,answerer.name={model_path}"
        system = build_system(spec, hardware=CPU_WITHOUT_FAST_PATHS)
        (ranked,) = system.rank([replace(batch, choices=[CHOICES] * 3)], 2)
        return {answer: answer.log_probability for answer in ranked[0]}

    expected = compute_choice_scores()
    config_path = model_path / "generation_config.json"
    constraints = {"min_length": 9, "forced_bos_token_id": 5, "forced_eos_token_id": 0}
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | constraints))
    assert compute_choice_scores() == pytest.approx(expected)


def test_vilt_confidence_is_the_sigmoid_of_the_logit(tmp_path, batch):
    path = save_vilt(tmp_path / "vilt")
    system, processor = build_system(path), load_processor(str(path))
    batch_choices = [(), (), ("Answer seven", "answer 3")]
    (ranked,) = system.rank([replace(batch, choices=batch_choices)], 3)
    for (image, question), choices, answers in zip(
        batch.get_image_questions(), batch_choices, ranked, strict=True
    ):
        inputs = processor(images=image.open(), text=question, return_tensors="pt")
        scores = system.model.load()(**inputs).logits[0].detach().sigmoid()
        if choices:
            normalized = scores[[7, 3]] / scores[[7, 3]].sum()
            expected = dict(zip(choices, normalized.tolist(), strict=True))
        else:
            top_indices = scores.topk(3).indices.tolist()
            expected = {f"answer {index}": scores[index].item() for index in top_indices}
        assert answers == sorted(expected, key=expected.get, reverse=True)
        confidences = {answer: answer.confidence for answer in answers}
        assert confidences == pytest.approx(expected, abs=1e-4)
    with pytest.raises(InputError, match="does not include gas"):
        system.check_choices(["answer 3", "gas"])
