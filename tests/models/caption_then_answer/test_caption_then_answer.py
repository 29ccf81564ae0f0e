import json
import re
import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub.errors import GatedRepoError

from fusevqa.devices.hardware import Hardware
from fusevqa.models.caption_then_answer.language_model import LanguageModel
from fusevqa.models.vlm.model import VisionLanguageModel
from tests.samples import (
    CPU_HARDWARE,
    edit_json,
    read_predicted_answers,
    run_eval_command,
    write_circle_dataset,
    write_color_dataset,
)
from tests.tiny_baseline import build_system, save_vlm

STRATEGIES = ["greedy", "greedy_tags", "stochastic", "stochastic_summarized"]


@pytest.fixture
def caption_requests(monkeypatch):
    """Replaces VLM generation with captions that identify their image, and records the requests."""
    recorded = []

    def generate_texts(stage, requests, config):
        recorded.extend(requests)
        mode = "Sample" if config.top_k > 1 else "Greedy"
        for image, _ in requests:
            image_name = f"{image.member[5:8]} {int(image.member[-8:-4])}"
            yield [
                f"{mode} {number} of\n{image_name}{'.' * (number % 2)}"
                for number in range(1, config.samples + 1)
            ]

    monkeypatch.setattr(VisionLanguageModel, "generate_texts", generate_texts)
    return recorded


@pytest.fixture
def language_model_calls(monkeypatch):
    """Stubs all language models, and records each `(prompt, beams, length_penalty)`."""
    calls = []

    def rank(stage, model, prompts, choices, top_k, beams, length_penalty, *, lowercase=False):
        calls.extend((prompt, beams, length_penalty) for prompt in prompts)
        text = "Sure. Answer: A Gist"
        return [[text.lower() if lowercase else text]] * len(prompts)

    monkeypatch.setattr(LanguageModel, "rank", rank)
    return calls


@pytest.mark.parametrize(
    ("settings", "context_pattern", "expected_beams"),
    [
        ("strategy=greedy", r"Greedy 1 of val 1\.", 1),
        ("strategy=greedy,answerer.beams=3", r"Greedy 1 of val 1\.", 3),
        ("strategy=greedy_tags,tagger.threshold=0", r"Greedy 1 of val 1\. [a-z][a-z (),]+\.", 1),
        ("strategy=stochastic", r"Sample 1 of val 1\. Sample 2 of val 1\. Sample 3 of val 1\.", 5),
        ("strategy=stochastic,answerer.beams=1,captioner.samples=1", r"Sample 1 of val 1\.", 1),
        ("strategy=stochastic_summarized", "A Gist", 5),
        ("strategy=no_caption", "", 1),
    ],
)
def test_strategy_determines_answerer_prompt_and_beams(
    baseline_config_path,
    color_dataset_root,
    tmp_path,
    caption_requests,
    language_model_calls,
    settings,
    context_pattern,
    expected_beams,
):
    run_eval_command(
        color_dataset_root, tmp_path, f"{baseline_config_path},{settings}", "--data.batch_size=2"
    )
    prompt, beams, length_penalty = language_model_calls[-30]
    pattern = rf"Context: {context_pattern}\nQuestion: What color is it\?\nShort Answer:"
    assert re.fullmatch(pattern, prompt)
    assert (beams, length_penalty) == (expected_beams, -1)
    expected_prompts = [["Write a short caption for this photo."]] * (12 if context_pattern else 0)
    assert [request.prompts for request in caption_requests] == expected_prompts
    assert set(read_predicted_answers(next(tmp_path.glob("raw/*"))).values()) == {
        "sure. answer: a gist"
    }
    if "summarized" in settings:
        summarizer_prompt = language_model_calls[0][0]
        assert "\n1. Sample 1 of val 1.\n2. Sample 2 of val 1\n3. Sample 3" in summarizer_prompt
        assert 'after "answer:"' in summarizer_prompt


def test_only_retrieved_examples_get_greedy_captions(
    baseline_config_path, color_dataset_root, tmp_path, caption_requests, language_model_calls
):
    run_eval_command(
        color_dataset_root,
        tmp_path,
        f"{baseline_config_path},strategy=stochastic,examples.shots=2",
        "--limit=1",
    )
    example = r"Context: Greedy 1 of tra (\d+)\.\nQuestion: .+\?\nShort Answer: \w+\n\n"
    match = re.match(f"{example * 2}Context: Sample 1 of val", language_model_calls[0][0])
    assert len(caption_requests) == len(set(match.groups())) + 1


def test_blip2_captioner_gets_an_empty_prompt(
    baseline_config_path, color_dataset_root, tmp_path, caption_requests
):
    model_directory = save_vlm(tmp_path / "blip2", "blip2_opt")
    run_eval_command(
        color_dataset_root, tmp_path, f"{baseline_config_path},captioner.name={model_directory}"
    )
    assert [request.prompts for request in caption_requests] == [[""]] * 12


@pytest.mark.slow
def test_cached_captions_are_not_regenerated(
    baseline_config_path, color_dataset_root, tmp_path, caption_requests
):
    def count_new_captions(settings):
        previous_count = len(caption_requests)
        run_eval_command(color_dataset_root, tmp_path / "out", f"{baseline_config_path},{settings}")
        return len(caption_requests) - previous_count

    assert count_new_captions("examples.shots=0") == 12
    assert count_new_captions(f"answerer.name={baseline_config_path.parent / 'summarizer'}") == 0
    assert count_new_captions("strategy=greedy_tags,captioner.samples=7") == 0
    assert count_new_captions("examples.shots=2") > 0
    assert count_new_captions("examples.shots=1") == 0
    count_new_captions("examples.shots=8")
    assert len({request.image.digest for request in caption_requests}) == len(caption_requests)
    assert count_new_captions("captioner.prompt=Caption it.") == 12
    for seed in (1, 2):
        assert count_new_captions(f"captioner.name={save_vlm(tmp_path / 'other', seed=seed)}") == 12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cache_name", "base_setting", "overrides"),
    [
        (
            "captions",
            "strategy=stochastic",
            [
                "captioner.seed=1",
                "captioner.samples=2",
                "captioner.top_k=9",
                "captioner.max_new_tokens=2",
                "captioner.one_view=true",
                "captioner.processor.size.longest_edge=32",
            ],
        ),
        (
            "tags",
            "strategy=greedy_tags",
            ["tagger.threshold=0", "tagger.prompt=a {name}", "tagger.names=LABELS"],
        ),
        (
            "summaries",
            "strategy=stochastic_summarized",
            [
                "summarizer.marker=x",
                "summarizer.max_new_tokens=2",
                "summarizer.prompt={captions}",
                "captioner.seed=1",
            ],
        ),
        ("examples", "examples.shots=1", ["examples.by=question"]),
    ],
)
def test_settings_that_affect_a_stage_invalidate_its_cache(
    baseline_config_path,
    color_dataset_root,
    tmp_path,
    cache_directory,
    cache_name,
    base_setting,
    overrides,
):
    labels_path = tmp_path / "labels"
    labels_path.write_text("dog")
    other_root = write_color_dataset(tmp_path / "other", train_image_count=36)
    edit_json(
        next(other_root.glob("*train*questions.json")),
        lambda content: content["questions"][0].update(question="New?"),
    )
    commands = [
        [f"{baseline_config_path},{base_setting},{override}".replace("LABELS", str(labels_path))]
        for override in [base_setting, *overrides]
    ]
    flag = f"--data.root={other_root}" if cache_name == "examples" else "--trainer.precision=bf16"
    commands.append([*commands[0], flag])
    for expected_shard_count, arguments in enumerate(commands, 1):
        run_eval_command(color_dataset_root, tmp_path / "out", *arguments, "--limit=1")
        assert len(list(cache_directory.glob(f"{cache_name}/*/*.jsonl"))) == expected_shard_count, (
            arguments
        )


@pytest.mark.parametrize(
    "value", [r"A: {caption}\nQ: {question}", r'"A: {caption}\nQ: {question}"']
)
def test_overrides_accept_escapes_quotes_spaces_and_dashes(baseline_config_path, value):
    system = build_system(
        f"{baseline_config_path},answerer.prompt={value}, answerer.max-new-tokens=3"
    )
    assert system.description["answerer"]["prompt"] == "A: {caption}\nQ: {question}"
    assert system.description["answerer"]["max_new_tokens"] == 3


def test_t5_never_runs_in_fp16(baseline_config_path):
    system = build_system(
        baseline_config_path, hardware=replace(CPU_HARDWARE, precision="16-mixed")
    )
    assert (system.captioner.dtype, system.answerer.dtype) == (torch.float16, torch.float32)


@pytest.mark.slow
def test_models_load_one_at_a_time_and_a_cached_run_loads_only_the_answerer(
    baseline_config_path, color_dataset_root, tmp_path, model_loads, cache_directory
):
    specs = [
        f"{baseline_config_path},examples.shots=2,strategy={strategy}" for strategy in STRATEGIES
    ]
    run_eval_command(color_dataset_root, tmp_path, *specs)
    assert {name for name, _ in model_loads} == {
        "clip vision",
        "clip text",
        "captioner",
        "tagger",
        "summarizer",
        "answerer",
    }
    assert not any(is_other_model_alive for _, is_other_model_alive in model_loads)
    model_loads.clear()
    run_eval_command(color_dataset_root, tmp_path, *specs)
    assert model_loads == [("answerer", False)] * 4
    for cache_name in ("captions", "tags", "summaries", "examples"):
        shard = next(cache_directory.glob(f"{cache_name}/*/*.jsonl"))
        assert "COCO_" in json.loads(shard.read_bytes().splitlines()[0])["item"]
        assert "name" in json.loads(shard.with_name("settings.json").read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_paper_config_answers_do_not_depend_on_batch_size(
    baseline_config_path, color_dataset_root, tmp_path, cache_directory, strategy
):
    models_directory = baseline_config_path.parent
    settings = {
        "strategy": strategy,
        "captioner.name": save_vlm(tmp_path / "blip2", "blip2_opt"),
        "captioner.samples": 4,
        "captioner.max_new_tokens": 6,
        "answerer.name": models_directory / "answerer",
        "summarizer.name": models_directory / "summarizer",
        "summarizer.max_new_tokens": 8,
        "tagger.name": models_directory / "tagger",
        "tagger.names": models_directory / "names.txt",
        "examples.name": models_directory / "clip",
        "examples.shots": 1,
    }
    spec = ",".join(["zero_shot_paper", *(f"{key}={value}" for key, value in settings.items())])
    answers = []
    for batch_size in (1, 8, 128):
        run_eval_command(
            color_dataset_root, tmp_path / str(batch_size), spec, f"--data.batch_size={batch_size}"
        )
        answers += map(read_predicted_answers, tmp_path.glob(f"{batch_size}/raw/*"))
        shutil.rmtree(cache_directory)
    assert len(set(answers[0].values())) > 1
    assert answers[0] == answers[1] == answers[2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("answerer.prompt={caption} {query}", "answerer.prompt must contain {question}"),
        ("examples.prompt=Q: {question}", "examples.prompt must contain {answer}"),
        ("captioner.promt=Hello", "promt"),
        ("captioner.processor.do_image_spliting=false", "no setting do_image_spliting"),
        ("captioner.processor.size=big", "Correct `processor`"),
        ("strategy=best", "stochastic_summarized"),
        ("examples.shots=17", "at most 16"),
        ("captioner.name=/no/such/directory", "Cannot load the model /no/such/directory"),
        ("captioner.name=TINY/answerer", "t5 model. Set captioner.name to an image-text-to-text"),
        ("answerer.name=TINY/clip", "Set answerer.name to a language model"),
        ("strategy=greedy_tags,tagger.name=TINY/clip", "Set tagger.name to an OWL-ViT"),
        ("examples.shots=1,examples.name=TINY/tagger", "Set examples.name to a CLIP"),
    ],
)
def test_invalid_setting_fails_before_loading_weights(
    baseline_config_path, color_dataset_root, run_failing_command, model_loads, settings, message
):
    spec = f"{baseline_config_path},{settings}".replace("TINY", str(baseline_config_path.parent))
    assert message in run_failing_command("eval", spec, "--data.root", color_dataset_root)
    assert not model_loads


def test_model_larger_than_memory_is_rejected(
    baseline_config_path, color_dataset_root, run_failing_command, monkeypatch
):
    monkeypatch.setattr(Hardware, "total_memory_bytes", 1000)
    assert "Set captioner.name to a smaller" in run_failing_command(
        "eval", baseline_config_path, "--data.root", color_dataset_root
    )


def test_gated_model_error_links_to_its_terms(
    baseline_config_path, color_dataset_root, run_failing_command, monkeypatch
):
    error = GatedRepoError("401", response=Mock(status_code=401))
    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", Mock(side_effect=error))
    message = run_failing_command(
        "eval",
        f"{baseline_config_path},answerer.name=some/llama",
        "--data.root",
        color_dataset_root,
    )
    assert "Accept its terms at https://huggingface.co/some/llama" in message


@pytest.mark.real_weights
def test_zero_shot_config_answers_color_questions(tmp_path):
    assert (
        run_eval_command(write_circle_dataset(tmp_path), tmp_path, "zero_shot")["systems"][0][
            "accuracy"
        ]
        == 100
    )
