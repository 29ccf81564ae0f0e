"""Light exports and checkpoints omit frozen backbones. A local hub cache replaces the hub."""

import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import fusevqa
from fusevqa import FusionModel, InputError
from fusevqa.commands.main import main
from fusevqa.models.fusion.backbones import load_backbone
from fusevqa.models.fusion.config import ROLES, ModelOptions
from fusevqa.models.fusion.random_backbones import build_random_backbone
from tests.interruptions import diff_runs
from tests.samples import edit_json, get_fusion_flags, load_checkpoint_weights, make_train_command
from tests.tiny_backbones import save_tiny_backbone
from tests.training.helpers import IN_PROCESS_FLAGS, train_until_crash

REVISION = "a" * 40
HUB_FLAGS = [f"--model.{role}.name=someone/{role}" for role in ROLES]
FREEZE_VISION = "--model.vision.frozen=true"
FROZEN_FLAGS = [FREEZE_VISION, "--model.text.frozen=true", "--model.decoder.lora.r=2"]


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    for role in ROLES:
        repository = tmp_path / f"hub/models--someone--{role}"
        for component in build_random_backbone(role, "random:tiny"):
            component.save_pretrained(repository / "snapshots" / REVISION)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(REVISION)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


@pytest.fixture
def frozen_run(hub_cache, color_dataset_root, tmp_path):
    flags = [*IN_PROCESS_FLAGS, *HUB_FLAGS, *FROZEN_FLAGS]
    main(make_train_command(color_dataset_root, tmp_path / "run", *flags))
    return tmp_path / "run"


def assert_same_weights(first_path, second_path, tolerance=0):
    first, second = map(FusionModel.from_pretrained, (first_path, second_path))
    torch.testing.assert_close(
        first.state_dict(), second.state_dict(), atol=tolerance, rtol=tolerance
    )


def list_weight_files(directory):
    paths = directory.rglob("*.safetensors")
    return {path.relative_to(directory).with_suffix("").as_posix() for path in paths}


@pytest.mark.slow
def test_light_export_of_grounded_model_omits_all_four_backbones(
    hub_cache, color_dataset_root, tmp_path
):
    snapshot = hub_cache / "models--someone--vision/snapshots" / REVISION
    shutil.copytree(save_tiny_backbone(tmp_path, "siglip"), snapshot, dirs_exist_ok=True)
    flags = [*get_fusion_flags("grounded"), *HUB_FLAGS]
    flags += [f"--model.{role}.frozen=true" for role in ROLES]
    run_directory = tmp_path / "run"
    main(make_train_command(color_dataset_root, run_directory, *IN_PROCESS_FLAGS, *flags))
    light_export = fusevqa.export(run_directory, tmp_path / "light", light=True, half=True)
    assert list_weight_files(light_export) == {"fusion", "trained_on", "chosen_on"}
    assert not list(light_export.rglob("tokenizer*"))
    assert_same_weights(light_export, run_directory, tolerance=1e-3)
    checkpoint_copy = shutil.copy(run_directory / "last.ckpt", tmp_path / "copy.ckpt")
    assert_same_weights(checkpoint_copy, run_directory / "last.ckpt")


def test_light_export_contains_only_trained_weights(frozen_run, tmp_path):
    light_export = tmp_path / "light"
    main(["export", str(frozen_run), str(light_export), "--light", "true"])
    assert list_weight_files(light_export) == {"fusion", "added", "trained_on", "chosen_on"}
    assert not list(light_export.rglob("tokenizer*"))
    assert_same_weights(light_export, frozen_run)
    card = (light_export / "README.md").read_text()
    for fragment in ("pip install", "fusevqa.load(", "someone/text` at revision", "It scores **"):
        assert fragment in card


@pytest.mark.usefixtures("trust_file_timestamps")
def test_changed_or_missing_hub_weights_are_rejected(frozen_run, hub_cache, tmp_path):
    light_export = fusevqa.export(frozen_run, tmp_path / "light", light=True)
    FusionModel.from_pretrained(light_export)
    path = hub_cache / f"models--someone--text/snapshots/{REVISION}/model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights["embeddings.LayerNorm.bias"][0] += 1e-3
    save_file(weights, path, {"format": "pt"})
    with pytest.raises(InputError, match="someone/text, whose local weights differ"):
        FusionModel.from_pretrained(light_export)
    shutil.rmtree(hub_cache)
    with pytest.raises(InputError, match="loads its vision backbone from someone/vision"):
        FusionModel.from_pretrained(light_export)


@pytest.mark.usefixtures("trust_file_timestamps")
def test_only_the_first_load_queries_the_hub(frozen_run, hub_cache, tmp_path, monkeypatch):
    light_export = fusevqa.export(frozen_run, tmp_path / "light", light=True)
    loaded_names = []

    def record_and_load(role, name, revision=None):
        loaded_names.append(name)
        return load_backbone(role, name, revision)

    monkeypatch.setattr("fusevqa.models.fusion.serialization.loader.load_backbone", record_and_load)
    for is_first_load in (True, False):
        loaded_names.clear()
        full_export = tmp_path / str(is_first_load)
        FusionModel.from_pretrained(light_export).save_pretrained(full_export)
        assert [name.startswith("someone/") for name in loaded_names] == [is_first_load] * 3
        assert not any(str(hub_cache) in path.read_text() for path in full_export.rglob("*.json"))
        assert_same_weights(full_export, frozen_run)


def test_run_directory_and_full_export_load_without_the_hub(frozen_run, hub_cache, tmp_path):
    light_export = fusevqa.export(frozen_run, tmp_path / "light", light=True)
    full_export = fusevqa.export(light_export, tmp_path / "full")
    checkpoint_copy = shutil.copy(frozen_run / "last.ckpt", tmp_path / "copy.ckpt")
    assert_same_weights(checkpoint_copy, frozen_run / "last.ckpt")
    shutil.rmtree(hub_cache)
    moved_run = frozen_run.rename(tmp_path / "moved")
    assert_same_weights(full_export, moved_run)
    assert FusionModel.from_pretrained(moved_run / "last.ckpt").trained_on
    assert not any("word_embeddings" in name for name in load_checkpoint_weights(moved_run))


def test_light_export_includes_a_backbone_trained_before_freezing(
    hub_cache, color_dataset_root, tmp_path
):
    first_run, second_run = tmp_path / "first", tmp_path / "second"
    two_steps = "--trainer.max_steps=2"
    main(make_train_command(color_dataset_root, first_run, two_steps, *HUB_FLAGS, FREEZE_VISION))
    flags = [two_steps, f"--init_from={first_run}", *FROZEN_FLAGS]
    main(make_train_command(color_dataset_root, second_run, *flags))
    light_export = fusevqa.export(second_run, tmp_path / "light", light=True)
    included_roles = {path.parent.name for path in light_export.glob("*/model.safetensors")}
    assert included_roles == {"text", "decoder"}
    assert_same_weights(light_export, second_run)


def test_light_export_finds_unrecorded_hub_sources(frozen_run, tmp_path):
    edit_json(frozen_run / "best/fusevqa.json", lambda manifest: manifest.pop("sources"))
    light_export = fusevqa.export(frozen_run, tmp_path / "light", light=True)
    assert not list(light_export.glob("*/*.safetensors"))


@pytest.mark.slow
def test_frozen_weights_are_written_once_and_final_checkpoint_is_self_contained(
    color_dataset_root, tmp_path, monkeypatch, run_failing_command
):
    written_files = []

    def record_and_save(tensors, path, metadata):
        written_files.append(f"{path.parent.name}/{path.name}")
        save_file(tensors, path, metadata)

    monkeypatch.setattr("fusevqa.models.fusion.serialization.format.save_file", record_and_save)
    reference_run = tmp_path / "reference"
    main(make_train_command(color_dataset_root, reference_run, *IN_PROCESS_FLAGS, *FROZEN_FLAGS))
    assert sum("vision" in name for name in written_files) == 2  # In frozen/ and in best/.
    assert sum(name.endswith("fusion.safetensors") for name in written_files) > 1
    final_copy = shutil.copy(reference_run / "last.ckpt", tmp_path / "final.ckpt")
    assert_same_weights(final_copy, reference_run / "last.ckpt")

    interrupted_run = train_until_crash(
        color_dataset_root, tmp_path / "interrupted", 11, *FROZEN_FLAGS
    )
    assert not any(
        name.startswith("model.vision") for name in load_checkpoint_weights(interrupted_run)
    )
    intermediate_copy = shutil.copy(interrupted_run / "last.ckpt", tmp_path / "intermediate.ckpt")
    message = run_failing_command("export", intermediate_copy, tmp_path / "export")
    assert "Copy the whole run directory" in message
    main(["train", f"--resume={interrupted_run}"])
    assert diff_runs(reference_run, interrupted_run) == []


@pytest.mark.real_weights
def test_light_export_omits_the_default_pretrained_backbones(tmp_path):
    options = ModelOptions()
    for role in ROLES:
        getattr(options, role).frozen = True
    FusionModel.from_backbones(options).save_pretrained(tmp_path / "full")
    light_export = fusevqa.export(tmp_path / "full", tmp_path / "light", light=True, half=True)
    assert sum(path.stat().st_size for path in light_export.rglob("*.*")) < 20e6
    assert_same_weights(light_export, tmp_path / "full", tolerance=1e-3)
    shutil.rmtree(tmp_path / "full")
