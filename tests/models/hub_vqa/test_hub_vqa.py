import json
import shutil
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import fusevqa
from benchmarks import parity
from fusevqa.data.batches import Batch
from fusevqa.errors import InputError
from fusevqa.models.fusion.serialization import loader
from fusevqa.models.fusion_system import FusionSystem
from fusevqa.models.hub_vqa import BlipVqa, ViltVqa
from fusevqa.models.hub_vqa.system import get_known_training_splits
from fusevqa.models.vlm import DirectVlm
from tests.samples import CPU_WITHOUT_FAST_PATHS, edit_json, run_eval_command
from tests.tiny_baseline import (
    VIDEO_VLMS,
    build_system,
    save_blip_vqa,
    save_vilt,
    save_vlm,
    write_random_images,
)

QUESTIONS = ["Why?", "What is on the long table?", "Is it red?", "Où?", "How many are there?"]


@pytest.fixture(scope="module")
def model_paths(tmp_path_factory):
    return {
        "blip": save_blip_vqa(tmp_path_factory.mktemp("blip")),
        "vilt": save_vilt(tmp_path_factory.mktemp("vilt")),
        **{family: save_vlm(tmp_path_factory.mktemp(family), family) for family in VIDEO_VLMS},
    }


@pytest.fixture
def batch(tmp_path):
    """Three images of different sizes, with five, four and three questions."""
    images = write_random_images(tmp_path, [(40, 90), (70, 70), (90, 30)])
    pairs = [(index, question) for index in range(3) for question in QUESTIONS[index:]]
    image_indices, questions = map(list, zip(*pairs, strict=True))
    return Batch(images, image_indices, questions, [""] * len(questions))


def predict_answers(system, batch):
    (answers,) = system.answer([batch])
    return [answer.strip() for answer in answers]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["blip", "vilt", *VIDEO_VLMS])
@pytest.mark.usefixtures("disable_prefix_cache")
def test_answers_match_transformers_at_any_batch_size(model_paths, batch, family):
    path = model_paths[family]
    system = build_system(path)
    assert type(system) is {"blip": BlipVqa, "vilt": ViltVqa}.get(family, DirectVlm)
    expected = list(parity.generate_reference_answers(system.model, batch.get_image_questions()))
    assert len(set(expected)) > 3
    assert predict_answers(system, batch) == expected
    assert predict_answers(build_system(path, batch_size=2), batch) == expected
    assert predict_answers(build_system(path, hardware=CPU_WITHOUT_FAST_PATHS), batch) == expected


def test_blip_encodes_each_image_once_and_drops_finished_answers(model_paths, batch, monkeypatch):
    system = build_system(model_paths["blip"], batch_size=4)
    model = system.model.load()
    monkeypatch.setattr(system.model, "load", lambda: model)

    def record_batch_sizes(module):
        batch_sizes = []
        module.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
        return batch_sizes

    vision_sizes = record_batch_sizes(model.vision_model)
    key_sizes = record_batch_sizes(model.text_encoder.encoder.layer[0].crossattention.self.key)
    head_sizes = record_batch_sizes(model.text_decoder.cls)
    assert len(predict_answers(system, batch)) == 12
    assert sum(vision_sizes) == sum(key_sizes) == 3
    assert min(head_sizes) < max(head_sizes) == 4


@pytest.mark.parametrize("family", ["blip", "vilt"])
def test_long_questions_are_truncated_and_counted(model_paths, batch, family):
    system = build_system(model_paths[family])
    longest = "x" * (system.model.max_length - 2)  # The tokenizer adds BOS and EOS.
    questions = [longest, longest + "y", longest + "z" * 900]
    assert system.count_truncated_questions(questions) == 2
    long_batch = Batch(batch.photos, [0] * 3, questions, [""] * 3)
    assert len(set(predict_answers(system, long_batch))) == 1


def test_vilt_accepts_any_aspect_ratio_and_preserves_rng_state(model_paths):
    model = fusevqa.load(model_paths["vilt"], trainer={"accelerator": "cpu"})
    model.ask(Image.new("RGB", (40, 40)), "Why?")
    rng_state = torch.get_rng_state()
    for size in ((1000, 3), (20, 399)):
        assert model.ask(Image.new("RGB", size), "Why?").startswith("answer ")
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_vl"])
def test_vlm_accepts_extreme_aspect_ratio_and_special_tokens(model_paths, family):
    image, question = Image.new("RGB", (3000, 10), "red"), "Is <video> or <image> there?"
    model = fusevqa.load(model_paths[family], trainer={"accelerator": "cpu", "precision": "32"})
    assert model.system.model.shares_prefix
    answer = model.ask(image, question)
    model.system.model.shares_prefix = False
    assert model.ask(image, question) == answer


def test_vilt_loads_with_the_legacy_class_name_of_its_hub_config(model_paths, batch, tmp_path):
    path = shutil.copytree(model_paths["vilt"], tmp_path / "vilt")
    architectures = ["ViltForVisualQuestionAnswering"]
    edit_json(path / "config.json", lambda config: config.update(architectures=architectures))
    expected = predict_answers(build_system(model_paths["vilt"]), batch)
    assert predict_answers(build_system(path), batch) == expected


def test_model_path_accepts_overrides(
    model_paths, color_dataset_root, tmp_path, run_failing_command
):
    spec = f"{model_paths['blip']},model.max_new_tokens=1"
    (result,) = run_eval_command(color_dataset_root, tmp_path, spec)["systems"]
    assert result["name"].endswith("+model.max_new_tokens=1")
    (raw_path,) = tmp_path.glob("raw/*")
    assert max(len(entry["answer"]) for entry in json.loads(raw_path.read_text())) == 1
    invalid_spec = f"{model_paths['vilt']},model.prompt=x"
    assert "prompt" in run_failing_command("eval", invalid_spec, "--data.root", color_dataset_root)


def test_vlm_config_accepts_blip_vqa(model_paths, batch):
    system = build_system(f"vlm,model.name={model_paths['blip']},model.max_new_tokens=20")
    expected = predict_answers(build_system(model_paths["blip"]), batch)
    assert predict_answers(system, batch) == expected


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("smolvlm", "one_view=true"),
        ("internvl", "processor.crop_to_patches=false"),
        ("qwen2_vl", "processor.size={shortest_edge: 256, longest_edge: 1024}"),
    ],
)
def test_processor_settings_reduce_image_tokens(model_paths, batch, family, setting):
    def count_tokens(spec):
        preprocessor = build_system(spec).model.preprocessor
        return preprocessor.encode_prefixes(batch.photos[:1])["input_ids"].numel()

    path = model_paths[family]
    assert count_tokens(f"{path},model.{setting}") < count_tokens(path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["BlipForConditionalGeneration"]}, "cannot answer questions"),
        ({"model_type": "vilt", "architectures": ["ViltForMaskedLM"]}, "cannot answer questions"),
        ({"model_type": "bert", "architectures": None}, "is a bert, which cannot answer"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}, "remote code"),
    ],
)
def test_unsupported_model_is_rejected(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "blip"} | config))
    with pytest.raises(InputError, match=message):
        build_system(tmp_path)


def test_vlm_without_chat_template_requires_a_prompt(tmp_path):
    (save_vlm(tmp_path, "llava") / "chat_template.jinja").unlink()
    with pytest.raises(InputError, match=r"Set model\.prompt"):
        build_system(tmp_path)
    system = build_system(f"{tmp_path},model.prompt=Q: {{question}}")
    assert system.model.prompt == "Q: {question}"


def test_bin_weights_may_contain_tensors_but_no_code(model_paths, tmp_path):
    path, image = (
        shutil.copytree(model_paths["vilt"], tmp_path / "vilt"),
        Image.new("RGB", (40, 40)),
    )
    expected = fusevqa.load(path).ask(image, QUESTIONS)
    weights = load_file(model_paths["vilt"] / "model.safetensors")
    (path / "model.safetensors").unlink()
    torch.save(weights, path / "pytorch_model.bin")
    assert fusevqa.load(path).ask(image, QUESTIONS) == expected
    torch.save(weights | {"code": print}, path / "pytorch_model.bin")
    with pytest.raises(InputError, match="Cannot load the model"):
        fusevqa.load(path).ask(image, QUESTIONS)


def test_fusevqa_export_on_the_hub_loads_as_a_fusion_system(trained_run_directory, monkeypatch):
    monkeypatch.setattr(
        loader, "hf_hub_download", lambda _, filename: trained_run_directory / "best" / filename
    )
    monkeypatch.setattr(loader, "snapshot_download", lambda _: trained_run_directory / "best")
    assert type(build_system("someone/export")) is FusionSystem
    with pytest.raises(InputError, match="cannot take"):
        build_system("someone/export,model.max_new_tokens=1")


def test_known_hub_ids_report_their_training_splits(model_paths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A relative path that looks like a hub id is matched as one.
    shutil.copytree(model_paths["blip"], "salesforce/BLIP-vqa-base")
    assert ("vqav2", "val") in build_system("salesforce/BLIP-vqa-base").pretrained_on
    assert not build_system(model_paths["blip"]).pretrained_on
    smolvlm_splits = get_known_training_splits("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    assert ("vqav2", "train") in smolvlm_splits
    assert ("vqav2", "val") not in smolvlm_splits


def test_same_answers_script_fails_on_a_mismatch(
    model_paths, color_dataset_root, monkeypatch, capsys
):
    arguments = [str(model_paths["blip"]), f"--root={color_dataset_root}", "--questions=6"]
    monkeypatch.setattr(sys, "argv", ["parity", *arguments])
    monkeypatch.setattr(parity, "configure_cli_process", lambda: None)
    for match_count, exit_code in ((6, 0), (0, 1)):
        with pytest.raises(SystemExit) as exit_info:
            parity.main()
        assert exit_info.value.code == exit_code
        assert f"{match_count} of 6 the same" in capsys.readouterr().out
        monkeypatch.setitem(parity._REFERENCE_FUNCTIONS, "blip", lambda *_: "something else")
