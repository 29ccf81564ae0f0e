"""Shareable outputs contain no local paths, and text from the data is always escaped."""

import json
import os
import shutil
from pathlib import Path

import pytest

import fusevqa
from fusevqa.commands.main import main
from tests.samples import FIRST_IMAGE_PATH, make_train_command, run_eval_command, write_csv

ESCAPE_SEQUENCE = "\x1b]0;owned\x07\x9b2J"


@pytest.mark.slow
def test_only_run_config_contains_local_paths(
    trained_run_directory, color_dataset_root, baseline_config_path, tmp_path, monkeypatch
):
    home, work = tmp_path / "alice", tmp_path / "work"
    for source, name in (
        (trained_run_directory / "best", "first"),
        (color_dataset_root, "vqa"),
        (baseline_config_path.parent, "stages"),
    ):
        shutil.copytree(source, home / name)
    work.mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setenv("HOME", str(home))
    backbones = ["--model.text.name=../alice/first/text", "--model.vision.name=~/first/vision"]
    for name, flags in (("new", backbones), ("tuned", [f"--init_from={home / 'first'}"])):
        flags = [*flags, "--trainer.max_steps=1", "--data.photos=../alice/vqa"]
        main(make_train_command(home / "vqa", work / name, *flags))
    monkeypatch.chdir(tmp_path)  # From any other directory, alice/bert parses as a hub id.
    flags = ["--model.text.name=alice/bert", "--trainer.max_steps=1"]
    (home / "bert").symlink_to("first/text")
    main(make_train_command(home / "vqa", work / "resumed", *flags))
    monkeypatch.chdir(work)
    main(["train", "--resume=resumed", "--trainer.max_steps=2"])
    shutil.copy(work / "new/last.ckpt", home)
    (home / "x.yaml").write_text("class_path: fusevqa.models.fusion_system.FusionSystem")
    run_eval_command(home / "vqa", home / "results", "prior")

    class ConstantSystem(fusevqa.System):
        def answer(self, batches):
            return (["no"] * len(batch.questions) for batch in batches)

    ConstantSystem.description = {"note": f"From {home}/a/b.", "files": [home / "c"], str(home): 1}
    systems = [
        f"~/x.yaml,weights={home / 'first'}",
        "shuffled:../alice/last.ckpt",
        "vlm,model.name=../alice/stages/captioner",
        home / "results/predictions/prior.json",
        ConstantSystem,
    ]
    results = fusevqa.evaluate(systems, data={"root": home / "vqa"}, limit=8, out="out")
    assert results.systems[0].name == "x+weights=first"
    private_strings = (b"alice", bytes(tmp_path))
    leaking_paths = [
        path
        for path in Path().rglob("*")
        if "alice" in path.name
        or (path.is_file() and any(string in path.read_bytes() for string in private_strings))
    ]
    expected = [Path(name, "config.yaml") for name in ("new", "resumed", "tuned")]
    assert sorted(leaking_paths) == expected


def test_hub_ids_prompts_and_urls_are_not_redacted_as_paths(color_dataset_root, tmp_path):
    texts = [
        "google/flan-t5-base",
        "yes/no",
        "/think {question}",
        "a/b/c or </s>",
        "https://a.b/c/d",
    ]

    class ConstantSystem(fusevqa.System):
        def answer(self, batches):
            return (["no"] * len(batch.questions) for batch in batches)

    ConstantSystem.description = {"texts": texts, "names": "https://me:secret@a.b/c?token=secret"}
    (system,) = fusevqa.evaluate(
        ConstantSystem, data={"root": color_dataset_root}, out=tmp_path
    ).systems
    assert (system.description["texts"], system.description["names"]) == (texts, "https://a.b/c")


def test_table_text_is_escaped_in_terminal_output_and_model_card(
    tmp_path, capsys, run_failing_command
):
    data_root = tmp_path / f"data{ESCAPE_SEQUENCE}"
    run_dir, question_type = data_root / "run", f"<img src=x> [a](b) {ESCAPE_SEQUENCE}"
    for name in ("train", "val"):
        rows = [[f"{name}.png", "Q", "red", question_type]]
        write_csv(data_root, rows, f"{name}.csv", header="image,question,answer,type")
    main(make_train_command(data_root, run_dir, "--data.name=custom", "--trainer.max_steps=1"))
    run_eval_command(data_root, data_root / "out", run_dir, "--data.name=custom")
    (data_root / "val.csv").write_text(f"image,question,answer\n{ESCAPE_SEQUENCE}.png,Q,red")
    message = run_failing_command("eval", run_dir, "--data.name=custom", f"--data.root={data_root}")
    model_card = (run_dir / "best/README.md").read_text()
    assert r"\<img src=x\> \[a\](b)" in model_card
    assert r"\x1b]0;owned" in message
    assert set("\x1b\x07\x9b").isdisjoint("".join([*capsys.readouterr(), message, model_card]))


@pytest.mark.parametrize(
    "command",
    [
        "eval ~vqa --data.root ROOT",
        "eval prior --data.root ~vqa",
        "eval prior --data.root ROOT --data.photos ~vqa/coco",
        "eval prior --data.root ROOT --out ~vqa",
        "eval vlm,model.name=~vqa --data.root ROOT",
        "train --config ~vqa",
        "train --resume ~vqa",
        "train --config tiny --run_dir ~vqa",
        "train --config tiny --data.root ROOT --init_from ~vqa",
        "train --config tiny --data.root ROOT --model.text.name ~vqa",
        "ask prior ~vqa.jpg Why?",
        "download --data.root ~vqa",
    ],
)
def test_tilde_without_slash_error_suggests_fix(
    command, color_dataset_root, run_failing_command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    arguments = [color_dataset_root if word == "ROOT" else word for word in command.split()]
    assert "write ~/vqa" in run_failing_command(*arguments)


def test_non_utf8_text_is_rejected_but_non_utf8_path_works(
    trained_run_directory, writable_dataset_root, tmp_path, run_failing_command
):
    latin1_text = os.fsdecode("Café?".encode("latin-1"))
    assert "not UTF-8" in run_failing_command(
        "ask", trained_run_directory, writable_dataset_root / FIRST_IMAGE_PATH, latin1_text
    )
    system = f"vlm,model.prompt={latin1_text} {{question}}"
    assert "not UTF-8" in run_failing_command("eval", system, "--data.root", writable_dataset_root)
    results = run_eval_command(
        writable_dataset_root.rename(tmp_path / latin1_text), tmp_path, trained_run_directory
    )
    assert results["systems"][0]["accuracy"] > 90
    assert json.loads((tmp_path / "results.json").read_text())["data"]["questions"] == 30
