from dataclasses import replace

import pytest
import torch
from PIL import Image, ImageDraw
from torch.nn import functional

from fusevqa.data.batches import Batch
from fusevqa.data.images import ImageRef
from fusevqa.errors import InputError
from fusevqa.models.fusion.config import FusionOptions
from fusevqa.models.fusion.fusions import grounding
from fusevqa.models.fusion.model import FusionModel
from tests.samples import build_tiny_model
from tests.tiny_backbones import save_tiny_backbone


@torch.no_grad()
def ground_batch(model, batch):
    inputs = model.preprocessor.collate(batch)
    images = model.encode_photos(inputs.pixels)
    return images, model.ground(images, inputs.tower_questions, inputs.photo_of_question)


def build_peaked_attention_model(tmp_path, towers, **options):
    model = build_tiny_model(
        kind="grounded", vision=save_tiny_backbone(tmp_path, towers), **options
    )
    with torch.no_grad():
        for name, weight in model.vision.named_parameters():
            weight.mul_(5) if weight.ndim > 1 else weight.add_(0.1 * name.endswith("bias"))
    return model


@pytest.mark.parametrize("image_size", [None, 48])
@pytest.mark.parametrize("towers", ["siglip", "clip"])
def test_zero_relevance_weight_gives_the_tower_pooling(
    batch, tmp_path, monkeypatch, towers, image_size
):
    model = build_peaked_attention_model(tmp_path, towers, image_size=image_size)
    images, result = ground_batch(model, batch)
    expected = images.vectors[batch.photo_of_question]
    assert result.maps.shape == (len(batch.questions), ((image_size or 32) // 8) ** 2)
    assert not torch.allclose(result.attended[:, 0], expected, atol=0.01)
    monkeypatch.setattr(grounding, "_RELEVANCE_WEIGHT", 0)
    attended = ground_batch(model, batch)[1].attended
    torch.testing.assert_close(attended[:, 0], expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_grounding_matches_unbatched_siglip_head(batch, tmp_path):
    model = build_peaked_attention_model(tmp_path, "siglip")
    (images, result), head = ground_batch(model, batch), model.vision.head

    def pool_tokens(tokens, probe, attention_bias):
        hidden = head.attention(probe, tokens[None], tokens[None], attn_mask=attention_bias[None])[
            0
        ]
        return (hidden + head.mlp(head.layernorm(hidden)))[0, 0]

    # This probe gives a zero query, and so uniform attention.
    weight, bias = (
        tensor[:24] for tensor in (head.attention.in_proj_weight, head.attention.in_proj_bias)
    )
    zero_probe = torch.linalg.solve(weight.double(), -bias.double()).float()[None, None]
    for row, image_index in enumerate(batch.photo_of_question):
        tokens = images.tokens[image_index]
        query = functional.normalize(result.questions[row], dim=0) - model.fusion.mean_question
        cosines = functional.normalize(head(tokens[:, None])) @ query
        attention_bias = 2 * (cosines - cosines.mean()) / cosines.std(correction=0)
        expected = torch.stack(
            [pool_tokens(tokens, probe, attention_bias) for probe in (head.probe, zero_probe)]
        )
        torch.testing.assert_close(result.maps[row], cosines, atol=1e-5, rtol=0)
        torch.testing.assert_close(result.attended[row], expected, atol=0.02, rtol=0.01)


def test_text_tower_is_case_insensitive(batch):
    upper_case_batch = replace(batch, questions=[question.upper() for question in batch.questions])
    model = build_tiny_model(kind="grounded")
    torch.testing.assert_close(
        ground_batch(model, upper_case_batch)[1].maps, ground_batch(model, batch)[1].maps
    )


def test_question_truncated_only_by_the_tower_is_reported():
    long, short = "Why " * 30, "Why?"
    assert build_tiny_model(kind="grounded").preprocessor.find_truncated([long, short]) == {long}
    assert not build_tiny_model().preprocessor.find_truncated([long, short])


def test_vision_encoder_without_a_text_tower_is_rejected(tmp_path):
    for name in ("random:tiny", save_tiny_backbone(tmp_path, "vit")):
        with pytest.raises(InputError, match=r"both towers of a SigLIP.*--model\.vision\.name"):
            build_tiny_model(kind="grounded", vision=name)


@pytest.mark.parametrize(
    ("kind", "class_path"),
    [("pooled", "fusevqa.GroundedFusion"), ("grounded", "torch.nn.Identity")],
)
def test_fusion_class_must_match_its_kind(kind, class_path):
    options = build_tiny_model(kind="grounded").options
    fusion = FusionOptions(kind=kind, class_path=class_path)
    with pytest.raises(InputError, match="Make both grounded, or neither"):
        FusionModel.from_backbones(replace(options, fusion=fusion))


def test_unsupported_customization_raises_input_error(batch):
    model = build_tiny_model(kind="grounded")
    inputs = model.preprocessor.collate(batch)
    with pytest.raises(InputError, match="Call the model's `ground` before"):
        model.answer(inputs._replace(tower_questions=None))
    model.vision.head = torch.nn.Sequential(model.vision.head)
    with pytest.raises(InputError, match="pooling unwrapped"):
        model.answer(inputs)


@pytest.mark.real_weights
def test_siglip_relevance_peaks_at_the_named_object(tmp_path):
    image = Image.new("RGB", (224, 224), "white")
    ImageDraw.Draw(image).ellipse((15, 70, 95, 150), fill="red")
    ImageDraw.Draw(image).polygon([(130, 150), (210, 150), (170, 70)], fill="blue")
    image.save(tmp_path / "shapes.png")
    model = build_tiny_model(kind="grounded", vision="google/siglip2-base-patch16-224")
    questions = ["What color is the circle?", "What color is the triangle?"]
    batch = Batch([ImageRef(str(tmp_path), "shapes.png")], [0, 0], questions, [])
    circle, triangle = ground_batch(model, batch)[1].maps.view(2, 14, 14)
    difference = (circle - triangle)[5:9]
    assert difference[:, 1:6].mean() > difference[:, 8:13].mean() + 0.01
