import os
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from PIL import Image

from fusevqa.models.execution.cached_inputs import build_collator
from fusevqa.models.execution.feature_cache import FeatureCache
from fusevqa.models.fusion.config import ROLES
from fusevqa.models.fusion.model import FusionModel
from fusevqa.models.fusion.preprocessing import CachedFeatures
from tests.models.execution.equivalence import BF16_HARDWARE, enable_all_fast_paths
from tests.samples import (
    CPU_HARDWARE,
    FIRST_IMAGE_PATH,
    build_tiny_model,
    make_split_batches,
    read_dataset_split,
    to_image_bytes,
)
from tests.tiny_backbones import save_tiny_backbone

ENCODERS = ["vision", "text"]
IMAGE_COUNT = 12


def read_all_questions(root):
    (batch,) = make_split_batches(read_dataset_split(root).with_images(), 100)
    return batch


def fill_caches(model, batch, hardware=CPU_HARDWARE, **options):
    """Return the collator, and the items that were not cached yet, by unit."""
    missing, original_fill = {}, FeatureCache.fill

    def record_fill(cache, items, make_batches, collate, encode, unit):
        items = list(items)
        missing.setdefault(unit, []).extend(
            item for item in items if item.digest not in cache.store
        )
        original_fill(cache, items, make_batches, collate, encode, unit)

    enable_all_fast_paths(model, hardware)
    with patch.object(FeatureCache, "fill", record_fill):
        return build_collator(model, [batch], hardware, **options), missing


def count_misses(unit, model, root, hardware=CPU_HARDWARE):
    """Also assert that the cached features equal those of the plain code."""
    batch = read_all_questions(root)
    collate, missing = fill_caches(model, batch, hardware)
    assert isinstance(collate(batch).pixels, CachedFeatures)
    cached = model.encode(collate(batch))
    model.disable_fast_paths()
    with hardware.autocast():
        images, questions = model.encode(model.preprocessor.collate(batch))
    images = images._replace(tokens=images.tokens[:, : cached[0].tokens.shape[1]])
    tolerance = 1e-5 if hardware == CPU_HARDWARE else 0.05
    torch.testing.assert_close(cached, (images, questions), atol=tolerance, rtol=0)
    return len(missing[unit])


@pytest.fixture
def model(color_dataset_root):
    """A model whose features are already cached."""
    model = build_tiny_model(ENCODERS, "tokens")
    assert count_misses("images", model, color_dataset_root) == IMAGE_COUNT
    return model


@pytest.mark.parametrize("name", ["bert", "clip", "siglip"])
def test_questions_miss_only_for_other_weights(color_dataset_root, tmp_path, name):
    model = build_tiny_model(ENCODERS, text=save_tiny_backbone(tmp_path, name))
    assert count_misses("questions", model, color_dataset_root)
    assert not count_misses("questions", model, color_dataset_root)
    next(model.text.parameters()).mul_(2)
    assert count_misses("questions", model, color_dataset_root)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"kind": "cross_attention"}, 0),
        ({"kind": "pooled"}, IMAGE_COUNT),
        ({"kind": "tokens", "image_size": 48}, IMAGE_COUNT),
    ],
)
def test_only_the_same_grid_and_resolution_hit(model, color_dataset_root, options, expected):
    other_model = build_tiny_model(ENCODERS, **options)
    assert count_misses("images", other_model, color_dataset_root) == expected


def test_moved_data_and_exported_model_hit(model, writable_dataset_root, tmp_path):
    model.save_pretrained(tmp_path / "exported")
    exported = FusionModel.from_pretrained(tmp_path / "exported")
    assert count_misses("images", exported, writable_dataset_root) == 0


def test_changed_weight_misses(model, color_dataset_root):
    model.vision.layernorm.bias[0] += 1e-6
    assert count_misses("images", model, color_dataset_root) == IMAGE_COUNT


def test_changed_layer_attribute_misses(model, color_dataset_root):
    model.vision.layers[0].attention.scaling *= 2
    assert count_misses("images", model, color_dataset_root) == IMAGE_COUNT
    model.vision.embeddings.patch_embeddings.projection.padding = (3, 3)
    assert count_misses("images", model, color_dataset_root) == IMAGE_COUNT


def test_changed_preprocessing_misses(model, color_dataset_root):
    model.preprocessor.images.processor.image_mean = (0.4, 0.4, 0.4)
    assert count_misses("images", model, color_dataset_root) == IMAGE_COUNT


def test_changed_precision_misses(model, color_dataset_root):
    assert count_misses("images", model, color_dataset_root, BF16_HARDWARE) == IMAGE_COUNT


def test_changed_image_with_the_same_size_and_mtime_misses(model, writable_dataset_root):
    path = writable_dataset_root / FIRST_IMAGE_PATH
    status = path.stat()
    content = to_image_bytes(Image.new("RGB", (8, 8), "white"), "PNG")
    path.write_bytes(content.ljust(status.st_size, b"\0"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert count_misses("images", model, writable_dataset_root) == 1


def test_corrupted_probe_file_is_replaced(model, color_dataset_root, cache_directory):
    paths = list(cache_directory.glob("features/probes/*/*"))
    assert len(paths) == len(ENCODERS)
    for path in paths:
        path.write_bytes(path.read_bytes()[:50])
    assert count_misses("images", model, color_dataset_root) == 0


def test_probe_selects_a_directory_within_a_tolerance():
    def get_directory(noise):
        probe = torch.arange(8.0) + noise
        return FeatureCache(CPU_HARDWARE, [[8]], probe=[probe]).store.directory

    assert get_directory(0) == get_directory(1e-5) != get_directory(0.01) == get_directory(0.01001)


# With a text tower, the cache holds the grounding of each image-question pair.


@pytest.fixture
def batch(color_dataset_root):
    return read_all_questions(color_dataset_root)


def assert_matches_plain_forward(model, collate, batch, hardware=CPU_HARDWARE):
    def compute_results(collate):
        with hardware.autocast():
            loss = model(collate(batch, ["red"] * len(batch.questions))).loss
            answers = model.answer(collate(batch))
        return loss, torch.autograd.grad(loss, list(model.fusion.parameters())), answers

    *actual, answers = compute_results(collate)
    model.disable_fast_paths()
    *expected, expected_answers = compute_results(model.preprocessor.collate)
    if hardware == CPU_HARDWARE:
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
        assert answers == expected_answers
    torch.testing.assert_close(actual[0], expected[0], atol=0, rtol=0.01)


def count_missing_images(model, batch):
    return len({pair.image for pair in fill_caches(model, batch)[1]["image-question pairs"]})


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("hardware", [CPU_HARDWARE, BF16_HARDWARE], ids=["fp32", "bf16"])
@pytest.mark.parametrize("towers", ["siglip", "clip"])
def test_cached_grounding_matches_plain_forward(batch, tmp_path, towers, hardware, beams):
    vision = save_tiny_backbone(tmp_path, towers)
    model = build_tiny_model(ROLES, "grounded", vision=vision, beams=beams)
    collate, _ = fill_caches(model, batch, hardware)
    assert collate.caches.keys() == {"vision", "text", "text_tower"}
    assert_matches_plain_forward(model, collate, batch, hardware)
    assert not model.fast_paths.logged_reasons


@pytest.mark.parametrize(("frozen", "cache_images"), [(ROLES, False), (["text"], True)])
def test_text_tower_is_cached_without_the_images(batch, frozen, cache_images):
    model = build_tiny_model(frozen, "grounded")
    collate, _ = fill_caches(model, batch, cache_images=cache_images)
    assert isinstance(collate(batch).pixels, torch.Tensor)
    assert isinstance(collate(batch).tower_questions, CachedFeatures)
    assert_matches_plain_forward(model, collate, batch)


def test_image_is_encoded_once_and_again_only_for_a_new_question(batch, tmp_path, monkeypatch):
    model, reads = build_tiny_model(ROLES, "grounded"), []
    image_class, read = type(batch.photos[0]), type(batch.photos[0]).read
    monkeypatch.setattr(image_class, "read", lambda image: reads.append(image) or read(image))
    assert count_missing_images(model, batch) == len(batch.photos) < len(batch.questions)
    assert [image for image in reads if image in batch.photos] == batch.photos
    model.save_pretrained(tmp_path / "exported")
    assert count_missing_images(FusionModel.from_pretrained(tmp_path / "exported"), batch) == 0
    edited_batch = replace(batch, questions=["Who?", *batch.questions[1:]])
    assert count_missing_images(model, edited_batch) == 1


@pytest.mark.parametrize(
    "key", ["vision.head.probe", "text_tower.head.bias", "fusion.mean_question"]
)
def test_grounding_misses_after_any_weight_changes(batch, key):
    model = build_tiny_model(ROLES, "grounded")
    fill_caches(model, batch)
    model.state_dict()[key].add_(1e-6)
    assert count_missing_images(model, batch) == len(batch.photos)


@pytest.mark.parametrize("role", ["vision", "text_tower"])
def test_hook_added_after_caching_takes_effect(batch, role):
    model = build_tiny_model(ROLES, "grounded")
    collate, _ = fill_caches(model, batch)
    getattr(model, role).encoder.layers[0].mlp.register_forward_hook(lambda *args: 50 * args[2])
    assert_matches_plain_forward(model, collate, batch)
    assert model.fast_paths.logged_reasons == {f"{role}.encoder.layers.0.mlp has a hook"}


def test_overridden_ground_is_not_cached(batch):
    class FlippedViews(FusionModel):
        def ground(self, *args):
            grounding = super().ground(*args)
            return grounding._replace(attended=grounding.attended.flip(1))

    model = FlippedViews.from_backbones(build_tiny_model(ROLES, "grounded").options).eval()
    collate, _ = fill_caches(model, batch)
    assert collate.caches.keys() == {"text"}
    assert_matches_plain_forward(model, collate, batch)


@pytest.mark.parametrize("hardware", [CPU_HARDWARE, BF16_HARDWARE], ids=["fp32", "bf16"])
@pytest.mark.parametrize("towers", ["siglip", "clip"])
def test_patches_are_added_to_an_existing_cache(batch, tmp_path, towers, hardware):
    vision = save_tiny_backbone(tmp_path, towers)
    fill_caches(build_tiny_model(ROLES, "grounded", vision=vision), batch, hardware)
    model = build_tiny_model(ROLES, "grounded", vision=vision, fusion={"patch_scores": True})
    torch.nn.init.normal_(model.fusion.patch_scorer.cue_weights.weight)
    collate, _ = fill_caches(model, batch, hardware)
    assert collate(batch).pixels.features[3].numel()
    assert_matches_plain_forward(model, collate, batch, hardware)
