import pytest
import torch
import transformers
from torch.nn import functional

from fusevqa.errors import InputError
from fusevqa.models.fusion.model import FusionModel
from tests.models.execution.equivalence import enable_all_fast_paths
from tests.samples import (
    CPU_HARDWARE,
    CPU_WITHOUT_FAST_PATHS,
    build_tiny_model,
    make_split_batches,
    read_dataset_split,
)
from tests.tiny_backbones import save_tiny_backbone

SIGLIP = "google/siglip-base-patch16-224"
REAL_WEIGHTS = pytest.mark.real_weights


@pytest.fixture
def batch(color_dataset_root):
    return make_split_batches(read_dataset_split(color_dataset_root).with_images(), 6)[0]


def get_backbone_name(name, tmp_path):
    return name if "/" in name else save_tiny_backbone(tmp_path, name)


@pytest.mark.parametrize("image_size", [None, 48])
@pytest.mark.parametrize("name", ["vit", "deit", "dinov2", "clip", "siglip"])
def test_image_features_match_transformers(batch, tmp_path, name, image_size):
    backbone_name = save_tiny_backbone(tmp_path, name)
    model = build_tiny_model(kind="tokens", vision=backbone_name, image_size=image_size)
    features = model.encode_photos(model.preprocessor.images(batch.photos))

    resize_options = (
        {"size": {"height": 48, "width": 48}, "do_center_crop": False} if image_size else {}
    )
    images = [image.open() for image in batch.photos]
    pixels = model.preprocessor.images.processor(images, return_tensors="pt", **resize_options)
    reference = transformers.AutoModel.from_pretrained(backbone_name)
    has_towers = name in ("clip", "siglip")
    encode = reference.get_image_features if has_towers else reference
    output = encode(**pixels, interpolate_pos_encoding=True)
    tokens = output.last_hidden_state
    torch.testing.assert_close(
        features.vectors, output.pooler_output if has_towers else tokens[:, 0]
    )
    side = (image_size or 32) // 8
    patches = tokens[:, {"deit": 2, "siglip": 0}.get(name, 1) :].mT.unflatten(-1, (side, side))
    pooled = functional.adaptive_avg_pool2d(patches, model.options.fusion.grid)
    torch.testing.assert_close(features.tokens, pooled.flatten(2).mT)


@pytest.mark.parametrize(
    "name",
    ["bert", "distilbert", "roberta", "clip", "siglip", pytest.param(SIGLIP, marks=REAL_WEIGHTS)],
)
@pytest.mark.parametrize(
    "hardware", [CPU_HARDWARE, CPU_WITHOUT_FAST_PATHS], ids=["packed", "padded"]
)
def test_question_features_match_unbatched_transformers(batch, tmp_path, name, hardware):
    backbone_name = get_backbone_name(name, tmp_path)
    model = build_tiny_model(text=backbone_name)
    enable_all_fast_paths(model, hardware)
    questions = model.encode_questions(model.preprocessor.questions(batch.questions))

    reference, tokenizer = (
        transformers.AutoModel.from_pretrained(backbone_name),
        model.preprocessor.questions.tokenizer,
    )
    for question, vector, actual_tokens in zip(
        batch.questions, questions.vectors, questions.tokens.values, strict=True
    ):
        ids = tokenizer(question, return_tensors="pt")["input_ids"]
        length = ids.shape[1]
        if "siglip" in name:
            max_length = reference.config.text_config.max_position_embeddings
            ids = functional.pad(ids, (0, max_length - length), value=tokenizer.pad_token_id)
        has_towers = hasattr(reference, "get_text_features")
        output = (reference.get_text_features if has_towers else reference)(input_ids=ids)
        tokens = output.last_hidden_state[0, :length]
        expected = output.pooler_output[0] if has_towers else tokens.mean(dim=0)
        tolerances = {"atol": 1e-4, "rtol": 1e-4}
        torch.testing.assert_close(vector, expected, **tolerances)
        torch.testing.assert_close(actual_tokens[:length], tokens, **tolerances)


@pytest.mark.parametrize("name", ["roberta", "clip", "siglip"])
def test_overlong_question_is_truncated(batch, tmp_path, name):
    model = build_tiny_model(kind="tokens", text=save_tiny_backbone(tmp_path, name))
    batch.questions[0] = "why " * 500
    answers = model.answer(model.preprocessor.collate(batch))
    assert len(answers) == len(batch.questions)
    assert enable_all_fast_paths(model).answer(model.preprocessor.collate(batch)) == answers


@pytest.mark.parametrize(
    "names",
    [("clip", "clip", "llama"), ("siglip", "siglip", "llama"), ("dinov2", "roberta", "llama")],
)
def test_other_backbones_use_every_weight_and_round_trip(batch, tmp_path, names):
    vision, text, decoder = (save_tiny_backbone(tmp_path, name) for name in names)
    model = build_tiny_model(kind="cross_attention", vision=vision, text=text, decoder=decoder)
    inputs = model.preprocessor.collate(batch, ["no"] * len(batch.questions))
    model(inputs).loss.backward()
    # DDP would wait for the gradient of a weight that went unused.
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)
    model.save_pretrained(tmp_path / "exported")
    reloaded = FusionModel.from_pretrained(tmp_path / "exported")
    reloaded_inputs = reloaded.preprocessor.collate(batch, ["no"] * len(batch.questions))
    torch.testing.assert_close(reloaded(reloaded_inputs), model(inputs))


def test_unsupported_architecture_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"electra.*--model\.text\.name"):
        build_tiny_model(text=save_tiny_backbone(tmp_path, "electra"))
    with pytest.raises(InputError, match=r"bert.*--model\.vision\.name"):
        build_tiny_model(vision=save_tiny_backbone(tmp_path, "bert"))
