import shutil
from importlib.util import find_spec

import pytest
from transformers import AutoConfig

from fusevqa.models.fusion.random_backbones import build_byte_tokenizer
from fusevqa.models.vlm.system import AnsweringVlm
from tests.samples import (
    FIRST_IMAGE_PATH,
    edit_json,
    read_predicted_answers,
    run_eval_command,
    write_circle_dataset,
    write_json,
)
from tests.tiny_baseline import save_vlm


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "family"),
    [
        ("vlm_idefics3", "idefics3"),
        ("vlm_llava", "llava_next"),
        ("vlm_llava", "llava_next_mistral"),
        ("vlm", "blip2_opt"),
        ("vlm", "idefics3"),
    ],
)
@pytest.mark.usefixtures("disable_prefix_cache")
def test_answers_do_not_depend_on_batch_size(
    color_dataset_root, tmp_path, config, family, monkeypatch
):
    image_counts, original_rank = [], AnsweringVlm.rank

    def record_image_count(stage, requests, *args):
        image_counts.append(len(requests))
        return original_rank(stage, requests, *args)

    monkeypatch.setattr(AnsweringVlm, "rank", record_image_count)
    spec, answers = f"{config},model.name={save_vlm(tmp_path / 'vlm', family)}", []
    for batch_size in (1, 8, 128):
        run_eval_command(
            color_dataset_root, tmp_path / str(batch_size), spec, f"--data.batch_size={batch_size}"
        )
        answers += map(read_predicted_answers, tmp_path.glob(f"{batch_size}/raw/*"))
    assert len(set(answers[0].values())) > 1
    assert answers[0] == answers[1] == answers[2]
    assert image_counts == [12] * 3


@pytest.mark.real_weights
def test_vlm_config_answers_color_questions(tmp_path):
    assert (
        run_eval_command(write_circle_dataset(tmp_path), tmp_path, "vlm")["systems"][0]["accuracy"]
        == 100
    )


@pytest.mark.parametrize(
    ("stage", "architecture"),
    [("captioner", "Idefics3Model"), ("answerer", "T5ForQuestionAnswering")],
)
def test_weights_saved_from_another_class_are_rejected(
    baseline_config_path, color_dataset_root, tmp_path, run_failing_command, stage, architecture
):
    path = shutil.copytree(baseline_config_path.parent / stage, tmp_path / stage)
    edit_json(path / "config.json", lambda config: config.update(architectures=[architecture]))
    spec = f"{baseline_config_path},{stage}.name={path}"
    assert architecture in run_failing_command("eval", spec, "--data.root", color_dataset_root)


@pytest.mark.real_weights
def test_blip_vqa_answers_but_is_rejected_as_a_captioner(tmp_path, run_failing_command):
    data_root, name = write_circle_dataset(tmp_path / "circles"), "Salesforce/blip-vqa-base"
    (result,) = run_eval_command(data_root, tmp_path / "out", name)["systems"]
    assert result["accuracy"] == 100
    spec = f"zero_shot,captioner.name={name}"
    assert "BlipForQuestionAnswering" in run_failing_command("eval", spec, "--data.root", data_root)


@pytest.mark.skipif(bool(find_spec("torchvision")), reason="torchvision is installed")
def test_error_suggests_torchvision_without_a_pil_image_processor(
    tmp_path, color_dataset_root, run_failing_command
):
    AutoConfig.for_model("lfm2_vl").save_pretrained(tmp_path)
    build_byte_tokenizer().save_pretrained(tmp_path)
    classes = {"processor_class": "Lfm2VlProcessor", "image_processor_type": "Lfm2VlImageProcessor"}
    write_json(tmp_path / "preprocessor_config.json", classes)
    assert "`pip install torchvision`" in run_failing_command(
        "ask", tmp_path, color_dataset_root / FIRST_IMAGE_PATH, "Red?"
    )
