import random
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch.utils._python_dispatch import TorchDispatchMode

from fusevqa.models.execution.cpu_kernels import CPU_ATTENTION
from fusevqa.models.execution.fast_paths import FastPath
from fusevqa.models.fusion.config import ROLES, LoraOptions
from fusevqa.models.fusion.fusions import FUSIONS
from fusevqa.models.fusion.lora import add_lora
from tests.models.execution.equivalence import (
    BF16_HARDWARE,
    assert_fast_paths_match,
    compute_output_and_gradients,
    enable_all_fast_paths,
)
from tests.samples import CPU_HARDWARE, CPU_WITHOUT_FAST_PATHS, TINY_DUAL_ENCODER, build_tiny_model
from tests.tiny_backbones import save_tiny_backbone

REAL_WEIGHTS = pytest.mark.real_weights


class OperatorRecorder(TorchDispatchMode):
    """Records the arguments of each call of one ATen operator."""

    def __init__(self, operator):
        super().__init__()
        self.operator, self.calls = operator, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is self.operator:
            self.calls.append(args)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("kind", "model_types"),
    [
        *((kind, ()) for kind in FUSIONS),
        ("pooled", ("vit", "distilbert", "llama")),
        ("pooled", ("deit", "roberta")),
        ("tokens", ("dinov2", "clip", "llama")),
        ("pooled", ("clip", "siglip")),
        ("pooled", ("siglip",)),
        ("grounded", ("clip", "roberta", "llama")),
    ],
)
def test_fast_paths_match_plain_loss_gradients_and_answers(batch, tmp_path, kind, model_types):
    """The bf16 paths run without autocast here, so that fp32 exposes small errors."""
    pairs = zip(ROLES, model_types, strict=False)
    model = build_tiny_model(
        kind=kind, **{role: save_tiny_backbone(tmp_path, name) for role, name in pairs}
    )
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.mul_(8 if weight.ndim > 1 and "fusion" not in name else 1)  # Sharper attention.
    assert_fast_paths_match(model, batch, BF16_HARDWARE)


@pytest.mark.parametrize("target_modules", [None, ["c_attn", "lm_head"]])
def test_fast_paths_support_lora(batch, target_modules):
    model = build_tiny_model()
    for role in ROLES:
        options = LoraOptions(r=2, target_modules=target_modules if role == "decoder" else None)
        add_lora(getattr(model, role), role, options)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.3)
    assert_fast_paths_match(model.eval(), batch, BF16_HARDWARE)


def test_enabling_replaces_no_method_or_class():
    def describe_modules():
        return [(type(module), sorted(vars(module)), module.training) for module in model.modules()]

    def get_attention_implementations():
        return {model.get_config(role)._attn_implementation for role in ROLES}

    model = build_tiny_model(frozen=["text"]).train()
    expected = describe_modules()
    enable_all_fast_paths(model, BF16_HARDWARE)
    assert describe_modules() == expected
    assert get_attention_implementations() == {CPU_ATTENTION}
    model.disable_fast_paths()
    assert get_attention_implementations() == {"sdpa"}
    model.enable_fast_paths(replace(BF16_HARDWARE, fast_paths=False), cuda_graphs=True)
    assert not model.fast_paths.enabled


def test_verification_changes_no_random_state_or_gradient():
    def draw_numbers():
        return torch.rand(()).item(), random.random(), np.random.rand()

    def seed_generators():
        torch.manual_seed(1), random.seed(1), np.random.seed(1)

    model = build_tiny_model().train()
    seed_generators()
    expected = draw_numbers()
    seed_generators()
    enable_all_fast_paths(model)
    assert draw_numbers() == expected
    assert all(weight.grad is None for weight in model.parameters())


def test_last_vit_layer_skips_unused_patches(batch):
    def count_multiplications(hardware):
        model.enable_fast_paths(hardware)
        inputs = model.preprocessor.collate(batch)
        with OperatorRecorder(torch.ops.aten.addmm.default) as recorder:
            model.compute_image_features(inputs.pixels, None, inputs.photo_of_question)
        return sum(rows.numel() * weight.shape[1] for _, rows, weight in recorder.calls)

    model = build_tiny_model()  # Its ViT has two layers.
    ratio = count_multiplications(CPU_HARDWARE) / count_multiplications(CPU_WITHOUT_FAST_PATHS)
    assert ratio < 0.5 + 0.5 * 0.35


@pytest.mark.parametrize(
    "name", [TINY_DUAL_ENCODER, pytest.param("google/siglip-base-patch16-224", marks=REAL_WEIGHTS)]
)
def test_text_tower_encodes_duplicate_questions_once(name):
    model = build_tiny_model(kind="grounded", vision=name)
    token_ids = model.preprocessor.tower_questions(["Why?", "Is it red?", "Why?", "How many?"])
    expected = model.encode_with_tower(token_ids)
    enable_all_fast_paths(model)
    with torch.no_grad(), OperatorRecorder(torch.ops.aten.embedding.default) as recorder:
        actual = model.encode_with_tower(token_ids)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert max(len(args[1]) for args in recorder.calls) == 3


@pytest.mark.parametrize("kind", FUSIONS)
def test_cast_weights_are_bitwise_equal_to_autocast(batch, kind):
    model = enable_all_fast_paths(build_tiny_model(kind=kind), BF16_HARDWARE)
    inputs = model.preprocessor.collate(batch, batch.question_types)
    with torch.no_grad(), BF16_HARDWARE.autocast():
        expected = model(inputs)
        model.cast_weights_for_inference()
        assert torch.equal(model(inputs).logits, expected.logits)
    assert model.fusion.fused.fc.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("decoder", ["random:tiny", "llama"])
def test_frozen_decoder_is_cast_once_until_it_changes(batch, tmp_path, decoder):
    name = save_tiny_backbone(tmp_path, decoder) if decoder == "llama" else decoder
    model = enable_all_fast_paths(build_tiny_model(["decoder"], decoder=name), BF16_HARDWARE)
    matrices = [weight for weight in model.decoder.parameters() if weight.ndim > 1]

    def run_step():
        with BF16_HARDWARE.autocast():
            return compute_output_and_gradients(model, batch)

    def count_casts():
        with OperatorRecorder(torch.ops.aten._to_copy.default) as recorder:
            run_step()
        return sum(args[0] is weight for args in recorder.calls for weight in matrices)

    def assert_equals_autocast():
        actual, paths = run_step(), model.fast_paths.enabled
        model.fast_paths.enabled = set(paths) - {FastPath.CAST_FROZEN_WEIGHTS}
        torch.testing.assert_close(actual, run_step(), atol=0, rtol=0)
        model.fast_paths.enabled = paths
        return actual[0].loss

    assert count_casts() > count_casts() == 0
    initial_loss = assert_equals_autocast()
    for weight in matrices:
        weight.mul_(3)
    assert assert_equals_autocast() != initial_loss
    fresh_model = build_tiny_model(["decoder"], decoder=name)
    fresh_model.load_state_dict(model.state_dict())
    with BF16_HARDWARE.autocast():
        fresh_model.fast_paths.select(fresh_model, model.fast_paths.enabled)
        expected = compute_output_and_gradients(fresh_model, batch)
    torch.testing.assert_close(run_step(), expected, atol=0, rtol=0)
    model.decoder.requires_grad_()
    assert len(run_step()[1]) == len(list(model.parameters()))


@pytest.mark.parametrize(
    "name", ["random:tiny", pytest.param("openai-community/gpt2", marks=REAL_WEIGHTS)]
)
def test_shortlist_head_matches_fp32_on_the_top_tokens(name):
    model = enable_all_fast_paths(build_tiny_model(decoder=name), BF16_HARDWARE)
    tokens = model.preprocessor.answers.tokenizer("Is the cat on a red mat? No, on two. " * 8)
    with torch.no_grad():
        hidden = model.decoder.base_model(torch.tensor([tokens["input_ids"]]))[0][0]
        expected = model.decoder.lm_head(hidden).log_softmax(dim=-1).topk(32)
    model.cast_weights_for_inference()
    actual = model.fast_paths.shortlist_head(hidden).log_softmax(dim=-1)
    assert torch.equal(actual.argmax(dim=1), expected.indices[:, 0])
    errors = actual.topk(32).values - expected.values
    assert errors.abs().max() < 0.03
    assert (errors - errors[:, :1]).abs().max() < 1e-3


def test_cpu_attention_applies_seeded_dropout(batch):
    model = enable_all_fast_paths(build_tiny_model(), BF16_HARDWARE)
    model.decoder.train()
    for module in model.decoder.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0

    def compute_loss(seed):
        torch.manual_seed(seed)
        return compute_output_and_gradients(model, batch)[0].loss.item()

    assert compute_loss(0) == compute_loss(1)
    model.decoder.transformer.h[0].attn.attn_dropout.p = 0.5
    assert compute_loss(0) == compute_loss(0) != compute_loss(1)


def test_lightning_transfers_inputs_without_blocking(batch):
    """Lightning passes `non_blocking` only to tensors, and not to a container with a `to`."""
    inputs = build_tiny_model().preprocessor.collate(batch, batch.question_types)
    with patch.object(torch.Tensor, "to") as transfer:
        move_data_to_device(inputs, torch.device("meta"))
    assert [call.kwargs for call in transfer.call_args_list] == [{"non_blocking": True}] * 3


@pytest.mark.parametrize("kind", FUSIONS)
def test_training_step_never_synchronizes_with_the_device(batch, kind):
    """A tensor on the meta device has no values, so reading one raises."""
    hardware = replace(CPU_HARDWARE, device=torch.device("meta"))
    model = enable_all_fast_paths(build_tiny_model(kind=kind), hardware).train().to("meta")
    inputs = model.preprocessor.collate(batch, batch.question_types)
    model(hardware.to_device(inputs)).loss.backward()
    assert all(weight.grad.is_meta for weight in model.parameters() if weight.requires_grad)
