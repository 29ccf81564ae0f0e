from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from benchmarks import plain_recipe
from benchmarks.workload import Question, write_split
from fusevqa.data.batches import Batch
from fusevqa.data.images import ImageRef
from fusevqa.models.execution.packing import pack_decoder_rows
from fusevqa.models.fusion.config import ModelOptions
from fusevqa.models.fusion.fusions import FUSIONS
from fusevqa.models.fusion.model import FusionModel
from fusevqa.models.fusion.tensors import Padded
from tests.models.execution.equivalence import enable_all_fast_paths
from tests.samples import (
    CPU_HARDWARE,
    CPU_WITHOUT_FAST_PATHS,
    FIRST_IMAGE_PATH,
    build_tiny_model,
    make_split_batches,
    read_dataset_split,
    to_image_bytes,
)
from tests.tiny_backbones import save_tiny_backbone

ANSWERS = ["red", "no", "a long answer", ""]


@pytest.fixture(params=[CPU_HARDWARE, CPU_WITHOUT_FAST_PATHS], ids=["fast", "plain"])
def configure_paths(request):
    """A function that returns its model argument with all fast paths enabled, or with none."""
    return lambda model: enable_all_fast_paths(model, request.param)


@pytest.fixture(params=[*FUSIONS, "tokens into llama"])
def model(request, tmp_path, configure_paths):
    """The decoder's weights are scaled up, so that its answers depend on the whole prefix."""
    kind, _, decoder = request.param.partition(" into ")
    names = {"decoder": save_tiny_backbone(tmp_path, decoder)} if decoder else {}
    model = build_tiny_model(kind=kind, **names)
    with torch.no_grad():
        for weight in model.decoder.parameters():
            weight.mul_(10 if weight.ndim > 1 else 1)
    return configure_paths(model)


def make_answers(batch):
    return [ANSWERS[index % len(ANSWERS)] for index in range(len(batch.questions))]


def pack_batch(model, batch, answers=None):
    inputs = model.preprocessor.collate(batch, answers)
    return pack_decoder_rows(model.decoder, model.prefix_of(inputs), inputs.answers).packed


def iterate_unbatched_prefixes(model, batch):
    """Yield each question's prefix, computed in a batch of one."""
    for image, question in zip(batch.photo_of_question, batch.questions, strict=True):
        inputs = model.preprocessor.collate(Batch([batch.photos[image]], [0], [question], [""]))
        yield model.prefix_of(inputs)


def assert_same_loss_and_gradients(model, fast, plain):
    torch.testing.assert_close(fast, plain, rtol=1e-5, atol=1e-5)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    actual, expected = torch.autograd.grad(fast, weights), torch.autograd.grad(plain, weights)
    torch.testing.assert_close(
        actual, expected, atol=1e-3 * max(map(torch.max, expected)).item(), rtol=0
    )


def assert_matches_plain_recipe(model, batch):
    """The plain recipe uses one image per question, padding, and transformers' `generate`."""
    answers = make_answers(batch)
    inputs = model.preprocessor.collate(batch, answers)
    examples = [
        (batch.photos[image], question, [answer])
        for image, question, answer in zip(
            batch.photo_of_question, batch.questions, answers, strict=True
        )
    ]
    padded = plain_recipe.collate(model.preprocessor, examples)
    plain = plain_recipe.compute_loss(model, padded)
    per_token_loss = model(inputs).loss / inputs.answers.lengths.mean()
    assert_same_loss_and_gradients(model, per_token_loss, plain)
    with torch.no_grad():
        assert model.answer(model.preprocessor.collate(batch)) == plain_recipe.generate_answers(
            model, padded
        )


def test_loss_and_gradients_match_plain_recipe(batch, trained_run_directory, configure_paths):
    assert len(batch.photos) < len(batch.questions)
    assert_matches_plain_recipe(
        configure_paths(FusionModel.from_pretrained(trained_run_directory / "best")), batch
    )


@pytest.mark.parametrize("model", ["tokens"], indirect=True)
def test_image_repeated_across_rows_matches_plain_recipe(model, batch):
    questions = [f"Is it {'very ' * (index % 4)}red, {index}?" for index in range(24)]
    large_batch = Batch(
        batch.photos[:2], [int(index % 6 == 0) for index in range(24)], questions, []
    )
    assert len(pack_batch(model, large_batch).shared_slots) > 3 * model.options.fusion.grid**2
    assert_matches_plain_recipe(model, large_batch)


@pytest.mark.parametrize("kind", FUSIONS)
def test_image_with_300_questions_respects_batch_and_row_limits(color_dataset_root, tmp_path, kind):
    jpeg = (color_dataset_root / FIRST_IMAGE_PATH).read_bytes()
    questions = [Question(f"Is it {number}?", ["no"] * 10) for number in range(300)]
    write_split(tmp_path, "val", [(jpeg, questions[:3]), (jpeg, questions), (jpeg, questions[:5])])
    model, answer_count = enable_all_fast_paths(build_tiny_model(kind=kind, max_answer_tokens=3)), 0
    for batch in make_split_batches(read_dataset_split(tmp_path).with_images(), 128):
        assert len(batch.questions) <= 128
        inputs = model.preprocessor.collate(batch, ["no"] * len(batch.questions))
        assert pack_batch(model, batch, ["no"] * len(batch.questions)).positions.shape[1] <= 128
        assert model(inputs).loss.isfinite()
        answer_count += len(model.answer(model.preprocessor.collate(batch)))
    assert answer_count == 308


def test_only_large_jpegs_are_decoded_at_reduced_scale(tmp_path):
    preprocessor = build_tiny_model(image_size=224).preprocessor.images
    generator = np.random.default_rng(0)
    for size, decoded_width, tolerance in (((640, 480), 640, 0), ((3000, 2800), 750, 1.5)):
        noise = Image.fromarray(generator.integers(256, size=(90, 120, 3), dtype=np.uint8))
        (tmp_path / "a.jpg").write_bytes(to_image_bytes(noise.resize(size), quality=90))
        image = ImageRef(str(tmp_path), "a.jpg")
        assert image.open(3 * 224).width == decoded_width
        expected = preprocessor.resize(image.open()).astype(int)
        assert np.abs(preprocessor([image])[0].numpy() - expected).mean() <= tolerance


@pytest.mark.real_weights
def test_pretrained_backbones_match_plain_recipe(color_dataset_root, configure_paths):
    model = configure_paths(FusionModel.from_backbones(ModelOptions()).eval())
    assert_matches_plain_recipe(
        model, make_split_batches(read_dataset_split(color_dataset_root).with_images(), 4)[0]
    )


def test_batched_loss_and_gradients_match_unbatched(model, batch):
    tokenizer, answers, plain = model.preprocessor.answers.tokenizer, make_answers(batch), 0
    for prefix, answer in zip(iterate_unbatched_prefixes(model, batch), answers, strict=True):
        ids = tokenizer(f" {answer}", add_special_tokens=False)["input_ids"]
        ids = torch.tensor([*ids, tokenizer.eos_token_id])
        tokens = prefix.to_padded().values[0]
        embeddings = torch.cat([tokens, model.decoder.get_input_embeddings()(ids)])
        logits = model.decoder(inputs_embeds=embeddings[None]).logits[0, len(tokens) - 1 : -1]
        logits = prefix.scored(logits, Padded.from_dense(ids[None]))
        plain += functional.cross_entropy(logits, ids, reduction="sum")
    batched_loss = model(model.preprocessor.collate(batch, answers)).loss
    assert_same_loss_and_gradients(model, batched_loss, plain / len(answers))


@pytest.mark.slow
@pytest.mark.parametrize("kind", FUSIONS)
def test_every_fusion_overfits_a_small_set(tmp_path, kind):
    """The answers are random, and each depends on both its image and its question."""
    generator, images, answers = np.random.default_rng(0), [], []
    for _ in range(8):
        pixels = generator.integers(256, size=(4, 4, 3), dtype=np.uint8)
        answers += generator.permutation(["cat", "dog", "3", "no"]).tolist()[:2]
        questions = [Question(text, ["?"] * 10) for text in ("Who?", "What is it?")]
        images.append((to_image_bytes(Image.fromarray(pixels)), questions))
    write_split(tmp_path, "val", images)
    (batch,) = make_split_batches(read_dataset_split(tmp_path).with_images(), 16)
    model = build_tiny_model(kind=kind)
    inputs = model.preprocessor.collate(batch, answers)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    for _ in range(300):
        optimizer.zero_grad()
        loss = model(inputs).loss
        if loss < 0.25 and model.answer(model.preprocessor.collate(batch)) == answers:
            break
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    assert model.answer(model.preprocessor.collate(batch)) == answers


def generate_unbatched_answers(model, batch):
    beams = model.options.beams
    settings = {"num_beams": beams, "length_penalty": 0.0} if beams > 1 else {}
    sequences = [
        model.decoder.generate(
            inputs_embeds=prefix.to_padded().values.detach(),
            logits_processor=prefix.logits_processors(beams),
            max_new_tokens=model.options.max_answer_tokens,
            pad_token_id=0,
            **settings,
        )[0]
        for prefix in iterate_unbatched_prefixes(model, batch)
    ]
    texts = model.preprocessor.answers.tokenizer.batch_decode(sequences, skip_special_tokens=True)
    return [text.strip() for text in texts]


@pytest.mark.parametrize("beams", [1, 3])
def test_answers_match_unbatched_generate(model, batch, beams):
    model.options.beams = beams
    model.set_max_answer_tokens(5)
    answers = model.answer(model.preprocessor.collate(batch))
    assert answers == generate_unbatched_answers(model, batch)
    assert len(set(answers)) > 1


@pytest.mark.parametrize("beams", [1, 4])
def test_answers_of_different_lengths_match_unbatched_generate(
    batch, trained_run_directory, beams, configure_paths
):
    model = configure_paths(FusionModel.from_pretrained(trained_run_directory / "best"))
    model.options.beams = beams
    answers = model.answer(model.preprocessor.collate(batch))
    assert answers == generate_unbatched_answers(model, batch)
    assert len(set(map(len, answers))) > 2


def test_questions_in_a_batch_are_independent(model, batch):
    def compute_last_question_logits(questions, answers):
        inputs = model.preprocessor.collate(replace(batch, questions=questions), answers)
        return Padded.from_flat(model(inputs).logits, inputs.answers.lengths).values[-1, :4]

    assert batch.photo_of_question[-1] == batch.photo_of_question[-2]
    *others, last = batch.questions
    expected = compute_last_question_logits(batch.questions, ["no"] * len(batch.questions))
    changed = ["Who says so?"] * len(others), ["the other one"] * len(others)
    with_others_changed = compute_last_question_logits([*changed[0], last], [*changed[1], "no"])
    torch.testing.assert_close(with_others_changed, expected, atol=1e-4, rtol=0)
    with_itself_changed = compute_last_question_logits(
        [*others, last.upper()], ["no"] * len(batch.questions)
    )
    assert not torch.allclose(with_itself_changed, expected, atol=1e-3)


def test_each_image_is_decoded_encoded_and_packed_once(batch, monkeypatch):
    model, reads, encoded = build_tiny_model(kind="tokens"), [], []
    original = ImageRef.read
    monkeypatch.setattr(ImageRef, "read", lambda image: reads.append(image) or original(image))
    model.vision.register_forward_hook(lambda _, __, out: encoded.append(len(out[0])))
    packed = pack_batch(model, batch)
    assert (reads, encoded) == (batch.photos, [len(batch.photos)])
    assert len(packed.shared_slots) == len(batch.photos) * model.options.fusion.grid**2


@pytest.mark.parametrize("kind", ["pooled", "tokens"])
def test_gradient_checkpointing_saves_memory_and_preserves_gradients(batch, configure_paths, kind):
    def run_step(**options):
        model, saved = configure_paths(build_tiny_model(kind=kind, **options).train()), []
        inputs = model.preprocessor.collate(batch, make_answers(batch))
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved.append(tensor.numel()) or tensor, lambda tensor: tensor
        ):
            loss = model(inputs).loss
        return torch.autograd.grad(loss, list(model.parameters())), sum(saved)

    (plain, all_saved), (recomputed, saved) = run_step(), run_step(gradient_checkpointing=True)
    torch.testing.assert_close(recomputed, plain, atol=0, rtol=0)
    assert saved < all_saved / 2


def test_answer_ends_with_eos_unless_truncated(batch):
    preprocessor = build_tiny_model().preprocessor
    single_batch = Batch(batch.photos[:1], [0], ["Why?"], [""])

    def get_eos_mask(answer):
        labels = preprocessor.collate(single_batch, [answer]).answers.unpadded()
        return (labels == preprocessor.answers.tokenizer.eos_token_id).tolist()

    assert get_eos_mask("no") == [False, False, False, True]
    assert get_eos_mask("<end>" * 9) == [False] * 16


def test_frozen_backbone_has_no_gradients_or_dropout():
    model = build_tiny_model(frozen=["text"]).train()
    assert not any(weight.requires_grad for weight in model.text.parameters())
    assert not any(module.training for module in model.text.modules())
    assert all(module.training for module in model.decoder.modules())


def test_large_logit_offset_does_not_affect_bf16_results(
    batch, trained_run_directory, configure_paths
):
    """Pretrained GPT-2 adds about -100 to every logit, which alone should change nothing."""
    model = configure_paths(FusionModel.from_pretrained(trained_run_directory / "best"))
    inputs = model.preprocessor.collate(batch)
    with_answers = model.preprocessor.collate(batch, ["no"] * len(batch.questions))
    expected = model(with_answers).loss.item(), model.answer(inputs)
    head, norm = model.decoder.lm_head, model.decoder.transformer.ln_f
    head.weight = torch.nn.Parameter(head.weight.detach() - 500 * norm.bias.detach().sign())
    with torch.autocast("cpu", torch.bfloat16):
        assert model(with_answers).loss.item() == pytest.approx(expected[0], rel=0.02)
        assert model.answer(inputs) == expected[1]
