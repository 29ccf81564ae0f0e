"""Checkpoints and exports round-trip exactly, load strictly, and are written atomically."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from fusevqa.data.batches import Batch
from fusevqa.errors import InputError
from fusevqa.files import compute_content_digest
from fusevqa.models.fusion.config import ROLES, ModelOptions
from fusevqa.models.fusion.model import FusionModel
from fusevqa.models.fusion.serialization.checkpoint import read_checkpoint, write_checkpoint
from tests.samples import (
    REPO_ROOT,
    build_tiny_model,
    edit_json,
    load_checkpoint_weights,
    make_split_batches,
    read_dataset_split,
    read_predicted_answers,
    run_eval_command,
)


def test_checkpoint_and_export_restore_every_weight(trained_run_directory, tmp_path):
    expected = {
        key.removeprefix("model."): value
        for key, value in load_checkpoint_weights(trained_run_directory).items()
    }
    model = FusionModel.from_pretrained(trained_run_directory / "last.ckpt")
    torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)
    model.save_pretrained(tmp_path / "exported")
    reloaded = FusionModel.from_pretrained(tmp_path / "exported")
    torch.testing.assert_close(reloaded.state_dict(), expected, atol=0, rtol=0)
    assert reloaded.options == model.options


def test_loaded_backbones_disable_hub_kernels(trained_run_directory):
    paths = trained_run_directory / "last.ckpt", trained_run_directory / "best"
    models = [
        *map(FusionModel.from_pretrained, paths),
        build_tiny_model(text=trained_run_directory / "best/text"),
    ]
    assert not any(getattr(model, role).use_kernels for model in models for role in ROLES)


@pytest.mark.slow
def test_answers_are_independent_of_batch_size_order_and_reloading(
    trained_run_directory, color_dataset_root, tmp_path
):
    model = FusionModel.from_pretrained(trained_run_directory / "last.ckpt")
    split = read_dataset_split(color_dataset_root).with_images()
    indices = torch.randperm(len(split), generator=torch.Generator().manual_seed(0)).numpy()
    answers = model.answer(model.preprocessor.collate(Batch.from_rows(split, indices)))
    expected = dict(zip(map(int, split.questions[indices]["question_id"]), answers, strict=True))
    assert len(set(answers)) > 4
    model.save_pretrained(tmp_path / "exported")
    systems = trained_run_directory / "last.ckpt", tmp_path / "exported"
    for batch_size in (1, 7, 100):
        output_directory = tmp_path / str(batch_size)
        run_eval_command(
            color_dataset_root, output_directory, *systems, f"--data.batch_size={batch_size}"
        )
        for name in (f"{trained_run_directory.name}-last", "exported"):
            assert read_predicted_answers(output_directory / f"raw/{name}.json") == expected


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_never_runs_pickled_code(tmp_path):
    torch.save({"fusevqa": TouchOnUnpickle(tmp_path / "executed")}, tmp_path / "model.ckpt")
    with pytest.raises(InputError, match="pickled code"):
        FusionModel.from_pretrained(tmp_path / "model.ckpt")
    assert not (tmp_path / "executed").exists()


def test_unloadable_checkpoint_does_not_replace_the_previous_one(tmp_path):
    checkpoint, path = {"fusevqa": {"format_version": 2}}, tmp_path / "run/last.ckpt"
    write_checkpoint(checkpoint, path)
    with pytest.raises(InputError, match="pickled numpy"):
        write_checkpoint(checkpoint | {"callbacks": np.zeros(3)}, path)
    assert read_checkpoint(path) == checkpoint
    assert list(path.parent.iterdir()) == [path]


def test_invalid_checkpoint_error_names_the_cause(trained_run_directory, tmp_path):
    path = tmp_path / "model.ckpt"
    path.write_bytes((trained_run_directory / "last.ckpt").read_bytes()[:5000])
    with pytest.raises(InputError, match="truncated"):
        FusionModel.from_pretrained(path)
    path.write_text("plain text")
    with pytest.raises(InputError, match="not a fusevqa checkpoint"):
        FusionModel.from_pretrained(path)
    torch.save({"state_dict": {}}, path)
    with pytest.raises(InputError, match="another program's"):
        FusionModel.from_pretrained(path)
    torch.save({"fusevqa": {"format_version": 3}}, path)
    with pytest.raises(InputError, match=r"format_version 3.*Upgrade"):
        FusionModel.from_pretrained(path)


def test_incomplete_export_is_rejected(trained_run_directory, tmp_path):
    export = shutil.copytree(trained_run_directory / "best", tmp_path / "best")
    weights_path = export / "text/model.safetensors"
    save_file(dict(list(load_file(weights_path).items())[1:]), weights_path)
    with pytest.raises(InputError, match="missing keys"):
        FusionModel.from_pretrained(export)
    weights_path.write_bytes(weights_path.read_bytes()[:-9])
    with pytest.raises(InputError, match="Cannot load"):
        FusionModel.from_pretrained(export)
    update_json(export / "fusevqa.json", format_version=3)
    with pytest.raises(InputError, match="format_version 3"):
        FusionModel.from_pretrained(export)


def add_weight(path, name):
    save_file(load_file(path) | {name: torch.zeros(3)}, path)


def update_json(path, **changes):
    edit_json(path, lambda content: content.update(changes))


def update_fusion_options(path, **changes):
    edit_json(path, lambda manifest: manifest["model"]["fusion"].update(changes))


def rename_to_last_checkpoint(path):
    path.rename(path.parent.with_name("last.ckpt"))


@pytest.mark.parametrize(
    ("filename", "corrupt", "arguments", "message"),
    [
        ("text/tokenizer.json", Path.unlink, {}, "missing text/tokenizer.json"),
        ("decoder/tokenizer_config.json", Path.unlink, {}, "missing decoder/tokenizer_"),
        ("decoder/model.safetensors", add_weight, {"name": "adapter"}, "unexpected keys.*adapter"),
        ("fusion.safetensors", add_weight, {"name": "gate"}, "unexpected keys.*gate"),
        ("text/config.json", update_json, {"num_hidden_layers": 1}, "unexpected keys.*layer.1"),
        ("vision/config.json", update_json, {"hidden_size": 64}, "mismatched shapes"),
        ("decoder/config.json", update_json, {"n_embd": "wide"}, "Cannot load"),
        ("decoder/tokenizer_config.json", update_json, {"eos_token": None}, "no EOS"),
        ("vision/preprocessor_config.json", update_json, {"image_mean": [0, 1]}, "mean"),
        ("fusevqa.json", update_json, {"model": None}, "corrupted"),
        ("fusevqa.json", update_json, {"code_version": "0.3.0"}, "corrupted.*code_version"),
        ("fusevqa.json", update_json, {"vocabularies": {"text": 1}}, "vocabulary size"),
        ("fusevqa.json", update_fusion_options, {"hidden_size": 65}, "mismatched shapes"),
        ("fusevqa.json", update_fusion_options, {"experts": 2}, "fusion.experts"),
        ("fusevqa.json", rename_to_last_checkpoint, {}, "missing fusevqa.json"),
    ],
)
def test_export_loads_strictly(
    trained_run_directory, tmp_path, filename, corrupt, arguments, message
):
    export = shutil.copytree(trained_run_directory / "best", tmp_path / "best")
    corrupt(export / filename, **arguments)
    with pytest.raises(InputError, match=message):
        FusionModel.from_pretrained(export.parent)


@pytest.mark.parametrize("role", ["text", "decoder"])
def test_backbone_without_tokenizer_files_is_rejected(trained_run_directory, tmp_path, role):
    """transformers would load BERT's and GPT-2's tokenizer classes with an empty vocabulary."""
    directory = shutil.copytree(trained_run_directory / "best" / role, tmp_path / role)
    for path in directory.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match="tokenizer files are missing"):
        build_tiny_model(**{role: directory})


@pytest.mark.parametrize("key", ["model.head.weight", "model.text.adapter", "model.fusion.gate"])
def test_checkpoint_loads_strictly(trained_run_directory, tmp_path, key):
    checkpoint = torch.load(trained_run_directory / "last.ckpt", weights_only=True)
    checkpoint["state_dict"][key] = torch.zeros(3)
    torch.save(checkpoint, tmp_path / "model.ckpt")
    with pytest.raises(InputError, match="unexpected keys"):
        FusionModel.from_pretrained(tmp_path / "model.ckpt")


def test_saving_preserves_user_files_and_permissions(trained_run_directory, tmp_path, monkeypatch):
    model = FusionModel.from_pretrained(trained_run_directory)
    tmp_path.chmod(0o700)
    monkeypatch.chdir(tmp_path)
    before = tmp_path.stat()
    model.save_pretrained(".")
    user_files = [Path("notes.txt"), Path("text/vocab.txt"), Path("README.md")]
    for path in user_files:
        path.write_text("user content")
    Path("fusion.safetensors").chmod(0o640)
    model.save_pretrained(".")
    assert [path.read_text() for path in user_files] == ["user content"] * 3
    assert "A fusevqa model" in Path("model_card.md").read_text()
    assert (tmp_path.stat().st_ino, tmp_path.stat().st_mode) == (before.st_ino, before.st_mode)
    assert Path("fusion.safetensors").stat().st_mode & 0o777 == 0o640
    assert Path("text/model.safetensors").stat().st_mode == user_files[0].stat().st_mode
    Path("fusevqa.json").unlink()
    with pytest.raises(InputError, match="would overwrite"):
        model.save_pretrained(".")


def test_saving_neither_follows_nor_removes_a_symlink(tmp_path):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "text").symlink_to("corpus")
    with pytest.raises(InputError, match="would overwrite text"):
        build_tiny_model().save_pretrained(tmp_path)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["corpus", "text"]


def test_overwriting_an_export_leaves_no_stale_files(trained_run_directory, tmp_path):
    export = shutil.copytree(trained_run_directory / "best", tmp_path / "best")
    build_tiny_model().save_pretrained(export)
    build_tiny_model().save_pretrained(tmp_path / "new")
    assert compute_content_digest(export) == compute_content_digest(tmp_path / "new")


@pytest.mark.parametrize("rename_count", [0, 3, 9])
def test_interrupted_save_is_completed_on_loading(
    trained_run_directory, tmp_path, monkeypatch, rename_count
):
    export = shutil.copytree(trained_run_directory / "best", tmp_path / "best")
    model = build_tiny_model()
    original_replace, counter = Path.replace, itertools.count()

    def replace_or_exit(source, target):
        return original_replace(source, target) if next(counter) < rename_count else sys.exit()

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_exit)
        with pytest.raises(SystemExit):
            model.save_pretrained(export)
    torch.testing.assert_close(FusionModel.from_pretrained(export).state_dict(), model.state_dict())


@pytest.mark.real_weights
def test_moved_export_of_pretrained_weights_loads_offline(color_dataset_root, tmp_path):
    model = FusionModel.from_backbones(ModelOptions(max_answer_tokens=3)).eval()
    model.save_pretrained(tmp_path / "original")
    export = (tmp_path / "original").rename(tmp_path / "moved")
    split = read_dataset_split(color_dataset_root).sample(4, 0).with_images()
    expected = model.answer(model.preprocessor.collate(make_split_batches(split, 4)[0]))
    offline_environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    flags = [
        f"--data.root={color_dataset_root}",
        f"--out={tmp_path}",
        "--limit=4",
        "--trainer.precision=32",
    ]
    command = [sys.executable, REPO_ROOT / "eval.py", export, *flags]
    subprocess.run(command, env=offline_environment, check=True)
    shutil.rmtree(export)
    assert list(read_predicted_answers(tmp_path / "raw/moved.json").values()) == expected
