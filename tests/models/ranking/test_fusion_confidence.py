"""Compares the fusion model's probabilities with its decoder scoring one answer at a time."""

import math
from dataclasses import replace

import pytest
import torch

import fusevqa
from fusevqa import FusionModel, Padded
from fusevqa.data.batches import Batch
from fusevqa.errors import InputError
from fusevqa.models.fusion.fusions import FUSIONS
from tests.samples import (
    CPU_HARDWARE,
    CPU_WITHOUT_FAST_PATHS,
    FIRST_IMAGE_PATH,
    build_tiny_model,
    make_split_batches,
    read_dataset_split,
    set_answer_vocabulary,
)
from tests.tiny_baseline import build_system

CHOICES = ("red", "no", "red and blue")
FAST_AND_REFERENCE = (CPU_HARDWARE, CPU_WITHOUT_FAST_PATHS)


@pytest.fixture
def batch(color_dataset_root):
    return make_split_batches(read_dataset_split(color_dataset_root).with_images(), 6)[0]


def split_batch(batch):
    """Return one batch per question."""
    return [
        Batch([image], [0], [question], [""]) for image, question in batch.get_image_questions()
    ]


@torch.no_grad()
def score_tokens(model, sample, token_ids):
    """Return the reference log-probability, with the softmax in double precision."""
    prefix, targets = model.prefix_of(model.preprocessor.collate(sample)), torch.tensor(token_ids)
    prefix_embeddings = prefix.to_padded().values[0]
    embeddings = torch.cat([prefix_embeddings, model.decoder.get_input_embeddings()(targets)])
    logits = model.decoder(inputs_embeds=embeddings[None]).logits[0]
    logits = prefix.scored(
        logits[len(prefix_embeddings) - 1 : -1], Padded.from_dense(targets[None])
    )
    return logits.double().log_softmax(dim=1)[range(len(targets)), targets].sum().item()


def score_text(model, sample, text):
    return score_tokens(model, sample, model.preprocessor.answers.tokenize([text])[0])


def get_log_probabilities(answers):
    return {answer: answer.log_probability for answer in answers}


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("kind", FUSIONS)
def test_answer_probability_matches_the_reference_in_any_batch(batch, tmp_path, kind, beams):
    model = build_tiny_model(kind=kind, beams=beams, max_answer_tokens=5)
    model.save_pretrained(tmp_path)
    expected_scores = []
    for sample in split_batch(batch):
        with torch.no_grad():
            prefix = model.prefix_of(model.preprocessor.collate(sample))
            (token_ids,) = model.generate(prefix).tolist()
        expected_scores.append(score_tokens(model, sample, token_ids))
    expected_texts = model.answer(model.preprocessor.collate(batch))
    for hardware in FAST_AND_REFERENCE:
        system = build_system(tmp_path, hardware=hardware)
        for batches in ([batch], split_batch(batch)):
            answers = [answer for output in system.answer(batches) for answer in output]
            assert answers == expected_texts
            scores = [math.log(answer.confidence) for answer in answers]
            assert scores == pytest.approx(expected_scores, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("hardware", FAST_AND_REFERENCE)
@pytest.mark.parametrize("kind", FUSIONS)
def test_choice_probabilities_match_the_reference(batch, tmp_path, monkeypatch, kind, hardware):
    """The batch also has open-ended questions, and `max_sequences=4` splits a choice's variants."""
    model = build_tiny_model(kind=kind, max_answer_tokens=16)
    model.save_pretrained(tmp_path)
    system = build_system(tmp_path, hardware=hardware)
    batch_choices = [CHOICES, (), CHOICES[:2]] * 2
    for max_sequences in (128, 4):
        ranker = replace(model.answer_ranker, max_sequences=max_sequences)
        monkeypatch.setattr(FusionModel, "answer_ranker", ranker)
        (ranked,) = system.rank([replace(batch, choices=batch_choices)], 3)
        for sample, choices, answers in zip(split_batch(batch), batch_choices, ranked, strict=True):
            if not choices:
                assert [answers] == next(system.rank([sample], 3))
                continue
            variant_scores = [
                [score_text(model, sample, text) for text in (choice, choice.capitalize())]
                for choice in choices
            ]
            expected, order = torch.tensor(variant_scores).logsumexp(dim=1).sort(descending=True)
            assert answers == [choices[index] for index in order]
            scores = [answer.log_probability for answer in answers]
            assert scores == pytest.approx(expected, abs=1e-3)
            confidences = [answer.confidence for answer in answers]
            assert confidences == pytest.approx(expected.softmax(0), abs=1e-4)


@pytest.mark.parametrize("hardware", FAST_AND_REFERENCE)
def test_out_of_vocabulary_choices_extend_the_vocabulary_for_their_question_only(
    batch, tmp_path, hardware
):
    model = build_tiny_model(kind="grounded", max_answer_tokens=16)
    model.save_pretrained(tmp_path / "base")
    set_answer_vocabulary(model, ["gas", "oil"])
    model.save_pretrained(tmp_path / "extended")
    base_system = build_system(tmp_path / "base", hardware=hardware)
    extended_system = build_system(tmp_path / "extended", hardware=hardware)
    choices = ("Gas", "oil", "red")
    batch_choices = [choices, (), ("coal", "nod", "no")] * 2
    (actual,) = base_system.rank([replace(batch, choices=batch_choices)], 3)
    (in_vocabulary,) = extended_system.rank([replace(batch, choices=[choices] * 6)], 3)
    (open_ended,) = base_system.rank([batch], 3)
    for row, ranked in ((0, in_vocabulary), (1, open_ended), (3, in_vocabulary), (4, open_ended)):
        expected = get_log_probabilities(ranked[row])
        assert get_log_probabilities(actual[row]) == pytest.approx(expected, abs=1e-3)


def test_top_k_matches_transformers_beam_search(trained_run_directory, batch):
    model = FusionModel.from_pretrained(trained_run_directory)
    fast, reference = (
        next(build_system(trained_run_directory, hardware=hardware).rank([batch], 4))
        for hardware in FAST_AND_REFERENCE
    )
    assert fast == reference
    assert [answers[0] for answers in fast] == model.answer(model.preprocessor.collate(batch))
    for sample, answers, expected in zip(split_batch(batch), fast, reference, strict=True):
        confidences = [answer.confidence for answer in answers]
        assert 1 < len(answers) == len(set(answers)) <= 4
        assert confidences == sorted(confidences, reverse=True)
        assert confidences == pytest.approx([answer.confidence for answer in expected], rel=1e-3)
        top_score = score_text(model, sample, answers[0])
        assert answers[0].log_probability == pytest.approx(top_score, abs=1e-3)
        assert sum(confidences) <= 1


@pytest.mark.parametrize("hardware", FAST_AND_REFERENCE)
def test_log_probabilities_near_zero_keep_their_precision(
    trained_run_directory, batch, tmp_path, hardware
):
    model = FusionModel.from_pretrained(trained_run_directory)
    for weight in model.decoder.transformer.ln_f.parameters():
        weight.data *= 5
    model.save_pretrained(tmp_path)
    (answers,) = build_system(tmp_path, hardware=hardware).answer([batch])
    expected = [score_text(model, *pair) for pair in zip(split_batch(batch), answers, strict=True)]
    assert -1e-8 < max(expected) < 0
    actual = [answer.log_probability for answer in answers]
    assert actual == pytest.approx(expected, rel=1e-2, abs=1e-15)


@pytest.mark.parametrize("method", ["answer", "generate"])
def test_overridden_decoding_has_no_confidence(
    trained_run_directory, color_dataset_root, monkeypatch, method
):
    original = getattr(FusionModel, method)
    overrides = {
        "answer": lambda *args: [text[1:] for text in original(*args)],
        "generate": lambda *args: original(*args)[:, 2:],
    }
    subclass = type("CustomModel", (FusionModel,), {method: overrides[method]})
    monkeypatch.setattr("fusevqa.models.fusion_system.FusionModel", subclass)
    model = fusevqa.load(trained_run_directory)
    image, question = color_dataset_root / FIRST_IMAGE_PATH, "What color is it?"
    answer = model.ask(image, question)
    assert (answer, answer.confidence) == ("ed", None)
    for kwargs in ({"top_k": 2}, {"choices": CHOICES}):
        with pytest.raises(InputError, match=f"overrides `{method}`"):
            model.ask(image, question, **kwargs)
