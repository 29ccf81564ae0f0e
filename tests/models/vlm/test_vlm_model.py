import pytest
import torch
from tokenizers.processors import TemplateProcessing

from fusevqa.data.corruptions.conditions import Condition
from fusevqa.data.images import ImageRef
from fusevqa.errors import InputError
from fusevqa.models.stage import ImagePrompts
from fusevqa.models.vlm.model import SamplingConfig, build_token_sampler
from tests.tiny_baseline import EOS_TOKEN_IDS, VLMS, build_system, save_vlm, write_random_images

SHARED_PREFIX_FAMILIES = [family for family in VLMS if family != "llava_next_mistral"]
QUESTIONS = ["Why?", "What is on the long table?", "Is <image> or <end> there?", "Où?"]
GREEDY = SamplingConfig(10)
SAMPLED = SamplingConfig(10, samples=5, top_k=50)


@pytest.fixture(scope="module")
def model_paths(tmp_path_factory):
    return {family: save_vlm(tmp_path_factory.mktemp(family), family) for family in VLMS}


@pytest.fixture
def requests(tmp_path):
    """The images differ in size, so some models give them different numbers of tokens."""
    images = write_random_images(tmp_path, [(40, 90), (70, 70), (90, 30), (33, 47)])
    return [ImagePrompts(image, QUESTIONS[index:]) for index, image in enumerate(images)]


def build_vlm(path, batch_size=128, one_view="false"):
    spec = f"vlm,model.name={path},model.one_view={one_view}"
    return build_system(spec, batch_size=batch_size).model


def generate(vlm, requests, config=GREEDY):
    return list(vlm.generate_texts(requests, config))


def decode(vlm, token_ids):
    token_ids = token_ids[:-1] if token_ids[-1] in EOS_TOKEN_IDS else token_ids
    return vlm.preprocessor.tokenizer.decode(token_ids, skip_special_tokens=True).strip()


@pytest.mark.slow
@pytest.mark.parametrize("family", VLMS)
def test_greedy_texts_match_unbatched_generate(model_paths, requests, family):
    vlm = build_vlm(model_paths[family])
    assert vlm.shares_prefix == (family in SHARED_PREFIX_FAMILIES)
    model, expected = vlm.load(), []
    for image, prompts in requests:
        for prompt in prompts:
            inputs = vlm.preprocessor.encode_prompts([ImagePrompts(image, [prompt])])
            token_ids = model.generate(**inputs, max_new_tokens=10, do_sample=False)[0].tolist()
            prompt_length = 1 if family == "blip2_t5" else inputs["input_ids"].shape[1]
            expected.append([decode(vlm, token_ids[prompt_length:])])
    assert len({text for (text,) in expected}) > 2
    assert generate(vlm, requests) == expected


@pytest.mark.slow
@pytest.mark.usefixtures("disable_prefix_cache")
@pytest.mark.parametrize("family", VLMS)
def test_samples_depend_only_on_the_image_and_the_seed(model_paths, requests, family):
    requests = [ImagePrompts(request.image, ["Describe."]) for request in requests]
    vlm, unbatched_vlm = build_vlm(model_paths[family]), build_vlm(model_paths[family], 1)
    samples = generate(vlm, requests, SAMPLED)
    assert len({text for texts in samples for text in texts}) > len(requests)
    assert generate(unbatched_vlm, requests[::-1], SAMPLED)[::-1] == samples
    assert generate(vlm, requests, SAMPLED._replace(seed=1)) != samples
    vlm.shares_prefix = False
    assert generate(vlm, requests, SAMPLED) == samples


@pytest.mark.parametrize("family", SHARED_PREFIX_FAMILIES)
@pytest.mark.parametrize("config", [GREEDY, SamplingConfig(4, samples=20, top_k=50)])
def test_vision_tower_runs_once_per_image(model_paths, requests, family, config, monkeypatch):
    vlm = build_vlm(model_paths[family], batch_size=1)
    model, tower_calls = vlm.load(), []
    model.get_encoder("image").register_forward_hook(lambda *_: tower_calls.append(1))
    monkeypatch.setattr(vlm, "load", lambda: model)
    outputs = generate(vlm, requests, config)
    assert [len(texts) for texts in outputs] == [config.samples] * 10
    assert len(tower_calls) == len(requests)
    assert generate(vlm, requests, config) == outputs
    assert len(generate(vlm, [ImagePrompts(requests[0].image, ["Another?"])])) == 1
    assert len(tower_calls) == len(requests)


def test_corrupted_images_are_not_cached(model_paths, requests, cache_directory):
    condition = Condition("jpeg", 1)
    corrupted = [
        ImagePrompts(image.with_corruption(condition), prompts) for image, prompts in requests
    ]
    assert len(generate(build_vlm(model_paths["idefics3"]), corrupted)) == 10
    assert not (cache_directory / "vlm-photos").exists()


def test_large_prefixes_are_not_cached(model_paths, requests, cache_directory, monkeypatch):
    vlm = build_vlm(model_paths["idefics3"])
    expected = generate(vlm, requests[1:2])
    (shard,) = cache_directory.glob("vlm-photos/*/*")
    monkeypatch.setattr("fusevqa.models.vlm.shared_prefix.MAX_CACHED_PREFIX_BYTES", 8)
    assert generate(vlm, requests)[4:7] == expected
    assert list(cache_directory.glob("vlm-photos/*/*")) == [shard]


def test_one_view_uses_a_separate_prefix_cache(model_paths, requests, cache_directory):
    tiled_texts = generate(build_vlm(model_paths["idefics3"]), requests)
    assert generate(build_vlm(model_paths["idefics3"], one_view="true"), requests) != tiled_texts
    assert len(list((cache_directory / "vlm-photos").iterdir())) == 2


def test_sampler_follows_the_renormalized_top_k_distribution():
    config = SamplingConfig(1, samples=20_000, top_k=3)
    sample_tokens = build_token_sampler(config, [ImageRef("", "", "digest")], torch.device("cpu"))
    logits = torch.tensor([0.1, 0.4, 0.05, 0.2, 0.25]).log().expand(20_000, -1)
    frequencies = sample_tokens(logits, torch.arange(20_000), 0).bincount() / 20_000
    expected = [0, 0.4 / 0.85, 0, 0.2 / 0.85, 0.25 / 0.85]
    assert frequencies.tolist() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(("family", "prompt_length"), [("blip2_opt", 4), ("blip2_t5", 1)])
def test_blip2_empty_prompt_matches_image_only_generate(
    model_paths, requests, family, prompt_length
):
    vlm = build_vlm(model_paths[family])
    if family == "blip2_t5":  # In the published config, the BOS token is also the EOS token.
        vlm.preprocessor.tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            single="$A <start>", special_tokens=[("<start>", 1)]
        )
    model, expected = vlm.load(), []
    for image, _ in requests:
        inputs = vlm.preprocessor.processor(image.open(), return_tensors="pt")
        token_ids = model.generate(**inputs, max_new_tokens=10)
        expected.append([decode(vlm, token_ids[0, prompt_length:].tolist())])
    assert any(text for (text,) in expected)
    assert generate(vlm, [ImagePrompts(image, [""]) for image, _ in requests]) == expected


def test_template_with_text_before_the_image_disables_prefix_sharing(tmp_path, requests):
    path = save_vlm(tmp_path / "vlm")
    (path / "chat_template.jinja").write_text("{{ messages[0].content[1].text }}<image>:")
    vlm = build_vlm(path)
    assert not vlm.shares_prefix
    assert len({text for (text,) in generate(vlm, requests[:1])}) > 1


@pytest.mark.parametrize("family", ["idefics3", "llava_next_mistral"])
def test_prompt_longer_than_the_context_is_rejected(model_paths, requests, family):
    with pytest.raises(InputError, match="never truncated"):
        generate(build_vlm(model_paths[family]), [ImagePrompts(requests[0].image, ["x" * 9000])])
