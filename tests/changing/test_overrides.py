"""The feature cache and the fast paths never bypass a hook, a custom layer or an override."""

from dataclasses import replace

import pytest
import torch
import transformers
from lightning.pytorch import Callback

import fusevqa
from fusevqa import FusionModel
from fusevqa.models.execution.cached_inputs import build_collator
from fusevqa.models.fusion.fusions.standard import PooledFusion
from fusevqa.models.fusion.preprocessing import ImagePreprocessor
from tests.changing import changed
from tests.changing.runs import compute_logits, train_short_run
from tests.models.execution.equivalence import enable_all_fast_paths
from tests.samples import CPU_HARDWARE, build_tiny_model, load_checkpoint_weights

ENCODERS = ("vision", "text")


def fill_caches(model, batch):
    model.enable_fast_paths(CPU_HARDWARE, training=True)
    return build_collator(model, [batch], CPU_HARDWARE)


def compute_plain_logits(model, batch):
    model.disable_fast_paths()
    return compute_logits(model, batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ("decoder", None),
        ("decoder.lm_head", None),
        ("decoder.transformer.h.1", None),
        ("text.encoder.layer.0", None),
        ("vision.layers.1.attention", (17, 32)),
        ("vision", (17, 32)),
    ],
)
def test_hook_fires_in_training_and_validation(color_dataset_root, tmp_path, layer, shape):
    shapes_by_mode = {True: [], False: []}

    class RegisterHook(Callback):
        def on_train_start(self, trainer, module):
            module.model.get_submodule(layer).register_forward_hook(
                lambda _, __, output: shapes_by_mode[trainer.training].append(output[0].shape[1:])
            )

    flag = "--model.text.frozen=true"
    train_short_run(color_dataset_root, tmp_path, flag, callbacks=[RegisterHook()])
    assert len(shapes_by_mode[True]) == 8
    assert shapes_by_mode[False]
    assert not shape or set(shapes_by_mode[True]) == {shape}


def add_hooks(model, _):
    model.vision.layernorm.register_forward_hook(lambda _, __, output: output * 2)
    model.text.embeddings.register_forward_hook(lambda _, __, output: output * 2)


def double_output(function):
    return lambda *args, **kwargs: function(*args, **kwargs) * 2


def patch_layer_instances(model, _):
    for layer in (model.vision.layernorm, model.text.embeddings):
        layer.forward = double_output(layer.forward)


def patch_layer_classes(model, monkeypatch):
    for layer_class in map(type, (model.vision.embeddings, model.text.embeddings)):
        monkeypatch.setattr(layer_class, "forward", double_output(layer_class.forward))


def wrap_layers(model, _):
    for parent, name in ((model.vision.layers[0], "mlp"), (model.text.embeddings, "LayerNorm")):
        setattr(parent, name, changed.Mixing(getattr(parent, name)).requires_grad_(False))


def replace_preprocessor(model, _):
    class BlackImages(ImagePreprocessor):
        def __call__(self, images):
            return super().__call__(images) * 0

    images = BlackImages(model.preprocessor.images.processor)
    model.preprocessor = replace(model.preprocessor, images=images)


@pytest.mark.parametrize(
    "customize",
    [add_hooks, patch_layer_instances, patch_layer_classes, wrap_layers, replace_preprocessor],
)
@pytest.mark.parametrize("is_cache_full", [False, True])
def test_customized_encoder_neither_reads_nor_poisons_the_cache(batch, customize, is_cache_full):
    def compute_cached_logits(model):
        collate = fill_caches(model, batch)
        return model(collate(batch, batch.question_types)).logits, set(collate.caches)

    original_logits = compute_logits(build_tiny_model(ENCODERS), batch)
    if is_cache_full:
        compute_cached_logits(build_tiny_model(ENCODERS))
    with pytest.MonkeyPatch.context() as monkeypatch:
        customize(model := build_tiny_model(ENCODERS), monkeypatch)
        logits, cached_roles = compute_cached_logits(model)
        torch.testing.assert_close(logits, compute_plain_logits(model, batch))
    assert not cached_roles
    assert not torch.allclose(logits, original_logits, atol=1e-5)
    logits, cached_roles = compute_cached_logits(build_tiny_model(ENCODERS))
    torch.testing.assert_close(logits, original_logits)
    assert cached_roles == set(ENCODERS)


@pytest.mark.parametrize("customize", [add_hooks, lambda model, _: model.requires_grad_(True)])
def test_customization_after_collation_takes_effect(batch, customize):
    model = build_tiny_model(ENCODERS)
    inputs = fill_caches(model, batch)(batch, batch.question_types)
    customize(model, None)
    output = model(inputs)
    torch.testing.assert_close(output.logits, compute_plain_logits(model, batch))
    output.loss.backward()
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)


class MirroredInForward(FusionModel):
    def forward(self, inputs):
        return super().forward(inputs._replace(pixels=inputs.pixels.flip(-1)))


class MirroredInEncoder(FusionModel):
    def encode_photos(self, pixels):
        return super().encode_photos(pixels.flip(-1))


@pytest.mark.parametrize("model_class", [MirroredInForward, MirroredInEncoder])
def test_override_receives_pixels(batch, model_class, capsys):
    model = model_class.from_backbones(build_tiny_model(ENCODERS).options).eval()
    logits = model(fill_caches(model, batch)(batch, batch.question_types)).logits
    torch.testing.assert_close(logits, compute_plain_logits(model, batch))
    assert "feature_cache: the model overrides" in capsys.readouterr().err


def test_question_augmentation_keeps_the_image_cache(batch):
    class TokenDropout(FusionModel):
        def encode_questions(self, token_ids):
            mask = torch.rand(token_ids.values.shape) > 0.2
            return super().encode_questions(token_ids._replace(values=token_ids.values * mask))

    model = TokenDropout.from_backbones(build_tiny_model(ENCODERS).options)
    assert fill_caches(model, batch).caches.keys() == {"vision"}


def test_model_that_rejects_the_probe_batch_runs_without_fast_paths(batch, capsys):
    class RequiresLargeBatch(FusionModel):
        def fuse(self, photos, questions, photo_of_question):
            assert len(photo_of_question) > 3, "too few questions"
            return super().fuse(photos, questions, photo_of_question)

    model = RequiresLargeBatch.from_backbones(build_tiny_model(ENCODERS).options)
    assert model(fill_caches(model, batch)(batch, batch.question_types)).loss.isfinite()
    assert not model.fast_paths.enabled
    assert "too few questions" in capsys.readouterr().err


def test_verification_does_not_advance_a_step_counter():
    class Annealed(FusionModel):
        def __init__(self, options, backbones):
            super().__init__(options, backbones)
            self.call_count = 0
            self.register_buffer("step", torch.zeros(()))

        def fuse(self, photos, questions, photo_of_question):
            self.step += 1
            self.call_count += 1
            vectors = photos.vectors + (self.step + self.call_count) * torch.arange(32)
            return super().fuse(photos._replace(vectors=vectors), questions, photo_of_question)

    model = enable_all_fast_paths(Annealed.from_backbones(build_tiny_model(ENCODERS).options))
    assert (model.step.item(), model.call_count) == (0, 0)


def test_custom_forward_may_use_a_fusion_that_fuse_rejects(batch):
    class WithAuxiliaryOutput(FusionModel):
        def forward(self, inputs):
            indices = torch.from_numpy(inputs.photo_of_question)
            return self.fusion(*self.encode(inputs), indices)

    options = build_tiny_model().options
    options.fusion.class_path = "tests.changing.changed.Shaped"
    options.fusion.init_args = {"change": "pair"}
    model = WithAuxiliaryOutput.from_backbones(options)
    assert len(model(fill_caches(model, batch)(batch))) == 2


def test_flag_disables_the_fast_paths_and_the_cache(color_dataset_root, tmp_path, cache_directory):
    flags = ["--model.vision.frozen=true", "--trainer.fast_paths=false"]
    recorder = train_short_run(color_dataset_root, tmp_path / "run", *flags)
    assert not recorder.model.fast_paths.enabled
    options = {"data": {"root": color_dataset_root}, "out": tmp_path / "out"}
    plain = fusevqa.evaluate(tmp_path / "run", trainer={"fast_paths": False}, **options)
    assert not (cache_directory / "features").exists()
    fast = fusevqa.evaluate(tmp_path / "run", **options)
    assert fast.systems[0].accuracy == plain.systems[0].accuracy
    assert (cache_directory / "features").exists()


def test_copy_of_a_model_with_fast_paths_uses_its_own_weights(color_dataset_root, tmp_path):
    train_short_run(color_dataset_root, tmp_path, callbacks=[changed.Averaging()])
    assert load_checkpoint_weights(tmp_path)["model.decoder.transformer.ln_f.weight"].any()


def test_encode_photos_returns_tokens_even_if_the_cache_has_none(batch):
    model = build_tiny_model(ENCODERS)
    expected = model.encode_photos(model.preprocessor.images(batch.photos))
    inputs = fill_caches(model, batch)(batch)
    assert not inputs.pixels.features[1].numel()
    torch.testing.assert_close(model.encode_photos(inputs.pixels), expected)


def test_subclass_with_a_new_forward_uses_image_tokens_by_default():
    class SameForward(PooledFusion):
        pass

    class NewForward(PooledFusion):
        def forward(self, *args):
            return super().forward(*args)

    assert (SameForward.uses_image_tokens, NewForward.uses_image_tokens) == (False, True)


def test_unsupported_backbone_and_generation_config_take_effect(batch, trained_run_directory):
    model = FusionModel.from_pretrained(trained_run_directory)
    inputs = model.preprocessor.collate(batch)
    model.decoder.generation_config.min_new_tokens = 8
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 258}
    config = transformers.XLMRobertaConfig(**sizes, pad_token_id=2)
    model.text = transformers.XLMRobertaModel(config)
    expected_logits, expected_answers = compute_logits(model, batch), model.answer(inputs)
    model.enable_fast_paths(CPU_HARDWARE)
    torch.testing.assert_close(compute_logits(model, batch), expected_logits)
    assert model.answer(inputs) == expected_answers
    assert max(map(len, expected_answers)) > 5
