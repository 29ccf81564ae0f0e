"""Runs the documentation's commands and programs verbatim, with tiny models."""

import json
import re
import shlex
import shutil
import sys
import textwrap
from itertools import pairwise
from pathlib import Path

import pytest

from benchmarks.workload import Question, write_split
from fusevqa.api.export_options import parse_export_options
from fusevqa.api.parsing import build_command_parser, parse_eval_options, parse_options
from fusevqa.commands import train as train_command
from fusevqa.commands.download import DownloadOptions
from fusevqa.commands.main import main
from fusevqa.configs import get_shipped_configs, list_shipped_recipes
from fusevqa.data.cache import compute_digest, get_cache_directory
from fusevqa.data.datasets import tag_names, vqav2
from fusevqa.models.fusion.config import ROLES
from fusevqa.models.fusion.fusions import FUSIONS, standard
from fusevqa.models.fusion.random_backbones import build_random_backbone
from tests import tiny_baseline
from tests.samples import (
    FIRST_IMAGE_PATH,
    REPO_ROOT,
    build_tiny_model,
    edit_json,
    make_split_batches,
    read_dataset_split,
    run_eval_command,
    write_color_dataset,
)
from tests.tiny_backbones import save_tiny_backbone

MANUAL_PAGES = [REPO_ROOT / "README.md", *sorted(REPO_ROOT.glob("docs/*.md"))]
OTHER_PAGES = [
    REPO_ROOT / "CHANGELOG.md",
    REPO_ROOT / "CONTRIBUTING.md",
    REPO_ROOT / "benchmarks/README.md",
    REPO_ROOT / "checkpoints/README.md",
    REPO_ROOT / "models/starter/README.md",
]
DATA_PAGE = REPO_ROOT / "docs/data.md"
EXTEND_PAGE = REPO_ROOT / "docs/extend.md"
EVALUATE_PAGE = REPO_ROOT / "docs/evaluate.md"  # Its program reads the output of its commands.
SUBCOMMAND_BY_PREFIX = {"python train.py": "train", "python eval.py": "eval", "fusevqa": ""}
# Commands with these fragments are parsed but not run. They need a mirror, the hub, other
# benchmarks' files, four processes or more questions.
PARSE_ONLY_FRAGMENTS = (
    "download --data.name",
    "--data.name hub",
    "SAMPLE",
    "DAQUAR",
    "--trainer.devices",
    "--calibrate_on",
)
PARSERS = {
    "train": train_command.parse_train_options,
    "eval": parse_eval_options,
    "export": parse_export_options,
    "download": lambda flags: parse_options(
        build_command_parser("", DownloadOptions, ""), DownloadOptions, flags
    )[0],
}


def get_page_id(page):
    return str(page.relative_to(REPO_ROOT))


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def read_commands(page):
    """Return the page's shell commands as argument lists for `main`."""
    script = "".join(read_code_blocks(page, "sh")).replace("\\\n", "")
    return [
        shlex.split(subcommand + line.removeprefix(prefix), comments=True)
        for line in script.splitlines()
        for prefix, subcommand in SUBCOMMAND_BY_PREFIX.items()
        if line.startswith(f"{prefix} ")
    ]


def write_tiny_hub_models(directory, stage_directory):
    """Save a tiny model under each hub id in the shipped configs: a local directory wins."""
    for role, hub_id in {
        "vision": "google/vit-base-patch16-224",
        "text": "google-bert/bert-base-uncased",
        "decoder": "openai-community/gpt2",
    }.items():
        for part in build_random_backbone(role, "random:tiny"):
            part.save_pretrained(directory / hub_id)
    source_by_pattern = {
        "SmolVLM|Idefics3": stage_directory / "captioner",
        "flan-t5": stage_directory / "answerer",
        "owlvit": stage_directory / "tagger",
        "SmolLM2|Llama-2": stage_directory / "summarizer",
        "clip": stage_directory / "clip",
        "siglip": save_tiny_backbone(directory, "siglip"),
        "blip2": tiny_baseline.save_vlm(directory / "blip2", "blip2_opt"),
        "llava": tiny_baseline.save_vlm(directory / "llava", "llava_next"),
    }
    config_text = "".join(path.read_text() for path in get_shipped_configs().values())
    for hub_id in set(re.findall(r"name: ([\w-]+/[\w.-]+)", config_text)):
        if not (directory / hub_id).exists():
            (pattern,) = (pattern for pattern in source_by_pattern if re.search(pattern, hub_id))
            shutil.copytree(source_by_pattern[pattern], directory / hub_id)
    # The byte-level tokenizer needs a longer context for the summarizer's prompt.
    llama_config = directory / "meta-llama/Llama-2-13b-chat-hf/config.json"
    edit_json(llama_config, lambda config: config.update(max_position_embeddings=4096))


def write_example_data(directory):
    """Write the datasets, images and predictions file that the examples name."""
    source_root = write_color_dataset(directory / "colors", 12)
    jpeg = (source_root / FIRST_IMAGE_PATH).read_bytes()
    vqa_root = directory / "vqa"
    shutil.copytree(source_root, vqa_root, ignore=shutil.ignore_patterns("*val*"))
    val_images = [
        (path.read_bytes(), [Question("Red?", ["no"] * 10)])
        for path in sorted(source_root.glob("val2014/*"))[:2]
    ]
    write_split(vqa_root, "val", val_images)
    (vqa_root / "test2015").mkdir()
    (vqa_root / "test2015/COCO_test2015_000000000001.jpg").write_bytes(jpeg)
    for split in ("test", "test-dev"):
        path = vqa_root / vqav2.get_questions_file(split).json
        shutil.copy(vqa_root / vqav2.get_questions_file("val").json, path)
        edit_json(path, lambda content: content["questions"].pop())
    (directory / "SLICE").symlink_to(vqa_root)

    question_ids = read_dataset_split(vqa_root).get_column("question_id")
    predictions = [{"question_id": question_id, "answer": "no"} for question_id in question_ids]
    (directory / "theirs.json").write_text(json.dumps(predictions))
    (directory / "my-data/photos").mkdir(parents=True)
    for name in ("photo.jpg", "my-data/photos/kitchen.jpg"):
        (directory / name).write_bytes(jpeg)
    for split in ("train", "val"):
        (directory / f"my-data/{split}.csv").write_text(read_code_blocks(DATA_PAGE, "csv")[0])


@pytest.fixture(scope="module")
def example_inputs(tmp_path_factory, baseline_config_path):
    directory = tmp_path_factory.mktemp("example_inputs")
    write_tiny_hub_models(directory, baseline_config_path.parent)
    write_example_data(directory)
    (directory / "configs").symlink_to(REPO_ROOT / "configs")
    build_tiny_model(ROLES, "grounded").save_pretrained(directory / "starter")
    return directory


@pytest.fixture
def working_directory(example_inputs, tmp_path, monkeypatch):
    """The current and home directory, with links to the example inputs and no outputs."""
    for path in example_inputs.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (get_cache_directory("names") / compute_digest(tag_names.LVIS_URL)).write_text("cat\ndog")
    return tmp_path


def check_command_output(command, stdout):
    subcommand, *args = command
    flags = dict(pairwise(args))
    if subcommand == "train":
        assert list(Path(flags.get("--run_dir", "checkpoints/mine")).glob("**/best"))
    elif subcommand == "export":
        assert Path(args[1], "fusevqa.json").is_file()
    elif subcommand == "ask":
        question_count = sum(arg.endswith("?") for arg in args)
        max_line_count = question_count * int(flags.get("--top_k", 1))
        assert question_count <= stdout.count("\n") <= max_line_count
    elif subcommand == "predict":
        assert len(Path(flags["--out"]).read_bytes().splitlines()) > 1
    elif subcommand != "download":
        default_directory = "results/grid" if subcommand == "grid" else "results"
        assert list(Path(flags.get("--out", default_directory)).glob("predictions/**/*.json"))


def check_error_analysis_example():
    exec("".join(read_code_blocks(EVALUATE_PAGE, "python")), namespace := {})
    systems = json.loads(Path("results/paper/results.json").read_text())["systems"]
    assert [len(system["seeds"]) for system in systems] == [3, 3, 0]
    expected = {f"{system['name']}_score": system["accuracy"] for system in systems}
    assert namespace["questions"][list(expected)].mean().to_dict() == pytest.approx(expected)
    assert "Attention (ours) & " in Path("results/paper/summary.tex").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(read_commands, MANUAL_PAGES)), ids=get_page_id)
def test_documented_commands_run(page, working_directory, trained_run_directory, capsys):
    commands = read_commands(page)
    if not any("--run_dir checkpoints/mine" in shlex.join(command) for command in commands):
        shutil.copytree(trained_run_directory, "checkpoints/mine")
    for command in commands:
        if any(fragment in shlex.join(command) for fragment in PARSE_ONLY_FRAGMENTS):
            assert PARSERS[command[0]](command[1:]).data.root
        else:
            main(command)
            check_command_output(command, capsys.readouterr().out)
    if page == EVALUATE_PAGE:
        check_error_analysis_example()


@pytest.mark.slow
def test_documented_programs_run(
    working_directory, trained_run_directory, color_dataset_root, monkeypatch
):
    shutil.copytree(trained_run_directory, "checkpoints/mine")
    for page in MANUAL_PAGES:
        if page != EVALUATE_PAGE:
            for program in read_code_blocks(page, "python"):
                exec(program, {})

    monkeypatch.syspath_prepend(working_directory)
    monkeypatch.delitem(sys.modules, "my_vqa", raising=False)
    Path("my_vqa.py").write_text(read_code_blocks(EXTEND_PAGE, "python")[-1])
    Path("brightness.yaml").write_text(read_code_blocks(EXTEND_PAGE, "yaml")[-1])
    Path("beams.yaml").write_text(read_code_blocks(EVALUATE_PAGE, "yaml")[0])
    results = run_eval_command(
        color_dataset_root, working_directory, "brightness.yaml", "exported", "beams.yaml"
    )
    custom_system, *trained_systems = results["systems"]
    assert custom_system["description"]["threshold"] == 100
    assert min(system["accuracy"] for system in trained_systems) > 90


def test_contributing_fusion_trains(color_dataset_root, monkeypatch):
    (example,) = read_code_blocks(REPO_ROOT / "CONTRIBUTING.md", "python")
    exec(textwrap.dedent(example), namespace := dict(vars(standard)))
    monkeypatch.setitem(FUSIONS, "max_pool", namespace["MaxPoolFusion"])
    model = build_tiny_model(kind="max_pool")
    batch = make_split_batches(read_dataset_split(color_dataset_root).with_images(), 8)[0]
    model(model.preprocessor.collate(batch, ["red"] * len(batch.questions))).loss.backward()
    assert all(weight.grad is not None for weight in model.fusion.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("name", get_shipped_configs())
def test_every_shipped_config_runs(name, working_directory):
    system = name
    if name in list_shipped_recipes():
        system = "trained"
        flags = ["--data.name=vqav2", "--data.root=vqa", "--trainer.max_steps=1"]
        flags += ["--data.held_out_photos=2"] if name == "ablation" else []
        main(["train", f"--config={name}", *flags, f"--run_dir={system}"])
    assert run_eval_command("vqa", working_directory, system)["systems"][0]["questions"] == 2


@pytest.mark.parametrize("page", MANUAL_PAGES + OTHER_PAGES, ids=get_page_id)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors


@pytest.mark.parametrize("page", MANUAL_PAGES + OTHER_PAGES[1:], ids=get_page_id)
def test_quoted_source_paths_exist(page):
    pattern = r"`((?:benchmarks|configs|data|fusevqa|models|tests)/[\w./]*)`"
    paths = re.findall(pattern, page.read_text())
    assert [path for path in paths if not (REPO_ROOT / path).exists()] == []
