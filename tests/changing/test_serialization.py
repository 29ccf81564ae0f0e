"""A modified model trains, saves, loads and resumes, or fails with an error that says why."""

import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from torch import nn

from fusevqa import FusionModel, InputError
from fusevqa.commands.main import main
from fusevqa.models.fusion.config import ROLES
from tests.changing import changed
from tests.changing.runs import SHORT_RUN_FLAGS, compute_logits, make_class_flag, train_short_run
from tests.interruptions import diff_runs, launch_ranks
from tests.models.execution.equivalence import assert_fast_paths_match
from tests.samples import CPU_HARDWARE, build_tiny_model, edit_json, make_train_command
from tests.training.helpers import train_until_crash


def assert_reloads_with_same_logits(model, directory, batch):
    reloaded = FusionModel.from_pretrained(directory)
    assert torch.equal(compute_logits(reloaded, batch), compute_logits(model, batch))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "weight_name"),
    [
        ([make_class_flag("AddedLinear")], "extra.weight"),
        ([make_class_flag("AdapterInBlock")], "decoder.transformer.h.0.mlp.convolution.weight"),
        ([make_class_flag("AdapterInBlock"), "--model.decoder.frozen=true"], "convolution.weight"),
        ([make_class_flag("PeftWrapped")], "h.1.attn.c_attn.lora_B.default.weight"),
        ([make_class_flag("OtherText")], "text.embeddings_project.weight"),
        ([make_class_flag("Rearranged")], "decoder.lm_head.weight"),
        ([make_class_flag("Rearranged"), "--model.vision.frozen=true"], "decoder.lm_head.weight"),
        ([make_class_flag("OtherTextFirst")], "text.embeddings_project.weight"),
        ([make_class_flag("Initialising", "module")], "fusion.fused.to_prefix.weight"),
        ([make_class_flag("Noisy")], "fusion.fused.fc.weight"),
        (["--model.vision.frozen=true", "--model.vision.lora.r=2"], "0.attention.q_proj.lora_B"),
        (["--model.text.lora.r=2", "--model.gradient_checkpointing=true"], "query.lora_B"),
        (["--model.decoder.lora={r: 2, target_modules: [lm_head]}"], "lm_head.lora_B"),
    ],
)
def test_modified_model_trains_reloads_and_resumes(
    color_dataset_root, batch, tmp_path, flags, weight_name
):
    recorder = train_short_run(color_dataset_root, tmp_path / "reference", *flags)
    recorder.model.disable_fast_paths()  # A loaded model has none, and they round differently.
    final = recorder.model.state_dict()
    name = next(name for name in final if weight_name in name)
    assert not torch.equal(final[name], recorder.initial_state[name])
    for filename in ("last.ckpt", "best"):
        loaded = FusionModel.from_pretrained(tmp_path / "reference" / filename)
        torch.testing.assert_close(loaded.state_dict(), final, atol=0, rtol=0)
        assert torch.equal(compute_logits(loaded, batch), compute_logits(recorder.model, batch))
    train_until_crash(color_dataset_root, tmp_path / "run", 3, *SHORT_RUN_FLAGS, *flags)
    main(["train", f"--resume={tmp_path / 'run'}"])
    assert diff_runs(tmp_path / "reference", tmp_path / "run") == []


@pytest.mark.slow
@pytest.mark.parametrize("role", ROLES)
def test_lora_does_not_update_base_weights(color_dataset_root, tmp_path, role):
    recorder = train_short_run(color_dataset_root, tmp_path, f"--model.{role}.lora.r=2")
    is_updated = {
        name: not torch.equal(weight, recorder.initial_state[name])
        for name, weight in recorder.model.state_dict().items()
        if name.startswith(role)
    }
    assert is_updated == {name: "lora_" in name for name in is_updated}


@pytest.mark.parametrize("method", ["whole model", "wrapped backbone", "injected"])
def test_adapters_added_in_python_get_gradients_and_reload(batch, tmp_path, method):
    model = outer_model = build_tiny_model(frozen=["vision"])
    config = LoraConfig(r=2, lora_alpha=5, target_modules=["q_proj"], init_lora_weights=False)
    if method == "whole model":
        config.target_modules = {"q_proj", "fc", "query"}
        outer_model = get_peft_model(model, config)
    elif method == "wrapped backbone":
        model.vision = get_peft_model(model.vision, config)
    else:
        inject_adapter_in_model(config, model.vision)
    outer_model(model.preprocessor.collate(batch, batch.question_types)).loss.backward()
    gradients = [weight.grad for name, weight in model.named_parameters() if "lora_" in name]
    assert all(gradient.any() for gradient in gradients)
    assert gradients
    model.save_pretrained(tmp_path)
    assert_reloads_with_same_logits(model, tmp_path, batch)


def test_reassigned_backbone_is_used_and_saved(batch, tmp_path):
    model = build_tiny_model()
    original_logits, config = compute_logits(model, batch), model.initial_configs["text"]
    model.text = type(model.text)(type(config)(**config.to_dict() | {"hidden_act": "tanh"}), False)
    assert not torch.allclose(compute_logits(model, batch), original_logits)
    assert_fast_paths_match(model, batch, CPU_HARDWARE)
    model.save_pretrained(tmp_path)
    assert_reloads_with_same_logits(model, tmp_path, batch)


def test_layer_added_after_construction_loads_only_into_a_matching_subclass(tmp_path):
    model = build_tiny_model()
    model.extra = nn.Linear(32, 32)
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"extra\.weight.* was changed.*subclass"):
        FusionModel.from_pretrained(tmp_path)
    assert torch.equal(changed.AddedLinear.from_pretrained(tmp_path).extra.bias, model.extra.bias)


def test_finetuning_adds_layers_and_adapters_that_later_runs_inherit(
    trained_run_directory, color_dataset_root, tmp_path, capsys
):
    flags = [make_class_flag("AddedLinear"), "--model.decoder.lora.r=2"]
    first_run = train_short_run(
        color_dataset_root, tmp_path / "first", f"--init_from={trained_run_directory}", *flags
    )
    assert "newly initialized" in capsys.readouterr().err
    pretrained = FusionModel.from_pretrained(trained_run_directory)
    expected = pretrained.decoder.transformer.h[0].mlp.c_fc.weight
    lora_layer = first_run.model.decoder.transformer.h[0].mlp.c_fc
    assert torch.equal(lora_layer.base_layer.weight, expected)
    second_run = train_short_run(
        color_dataset_root, tmp_path / "second", f"--init_from={tmp_path / 'first'}"
    )
    torch.testing.assert_close(
        second_run.initial_state, first_run.model.state_dict(), atol=0, rtol=0
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            [make_class_flag("AddedLinear"), "--model.init_args.is_used=false"],
            "extra.weight, extra.bias got no",
        ),
        (
            [make_class_flag("FusionOnly", "module")],
            "optimizer does not have the trainable vision.",
        ),
        ([make_class_flag("AddedLinear"), "--model.init_args.wide=3"], "It takes: is_used"),
        ([make_class_flag("WithExtraState")], "_extra_state is a dict"),
        ([make_class_flag("Wrapping", "module")], "changed after the model was constructed"),
        (
            [
                "--trainer.callbacks+=tests.changing.changed.Unfreezing",
                "--model.vision.frozen=true",
            ],
            "optimizer does not have",
        ),
        ([make_class_flag("Missing")], "Cannot import"),
        ([make_class_flag("Mixing")], "subclass of FusionModel"),
        (["--model.init_args.rank=3"], "Set --model.class_path"),
        (["--model.text.lora.dropout=0.1"], "Set --model.text.lora.r"),
        (["--model.text.lora={r: 2, target_modules: [query, vlaue]}"], "no linear layer vlaue"),
    ],
)
def test_invalid_modification_fails_before_any_checkpoint(
    color_dataset_root, tmp_path, run_failing_command, flags, message
):
    assert message in run_failing_command(*make_train_command(color_dataset_root, tmp_path, *flags))
    assert not (tmp_path / "last.ckpt").exists()


@pytest.mark.slow
def test_unused_weight_fails_on_every_rank(color_dataset_root, tmp_path):
    flags = [make_class_flag("AddedLinear"), "--model.init_args.is_used=false"]
    command = make_train_command(color_dataset_root, tmp_path, *flags)
    assert launch_ranks(command, world_size=2) == [1, 1]


@pytest.mark.parametrize(
    "class_path", ["shared.payload.Model", "payload.Model", "this.Model", "pip.__main__.M"]
)
def test_class_path_cannot_run_a_script_or_code_from_the_export(tmp_path, monkeypatch, class_path):
    build_tiny_model().save_pretrained(export := tmp_path / "shared")
    (export / "payload.py").write_text("raise SystemExit('imported')")
    edit_json(
        export / "fusevqa.json", lambda manifest: manifest["model"].update(class_path=class_path)
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(export)
    with pytest.raises(InputError, match="will not be imported"):
        FusionModel.from_pretrained(export)
    assert class_path.rpartition(".")[0] not in sys.modules


def test_replaced_parameterless_layer_is_reported_on_loading(tmp_path):
    model = build_tiny_model()
    model.decoder.transformer.h[0].mlp.act = nn.Tanh()
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"h\.0\.mlp\.act was changed"):
        FusionModel.from_pretrained(tmp_path)


def test_active_adapter_is_restored_and_merged_adapters_are_rejected(batch, tmp_path):
    model = build_tiny_model()
    config = LoraConfig(r=2, target_modules=["query"], init_lora_weights=False)
    model.text = get_peft_model(model.text, config)
    model.text.add_adapter("second", config)
    model.save_pretrained(tmp_path)
    assert_reloads_with_same_logits(model, tmp_path, batch)
    model.text.merge_adapter()
    with pytest.raises(InputError, match="merged"):
        model.save_pretrained(tmp_path)


def test_subclass_constructor_modifies_the_trained_backbones_of_init_from(
    trained_run_directory, color_dataset_root, tmp_path, capsys
):
    pretrained = FusionModel.from_pretrained(trained_run_directory).state_dict()
    init_flag = f"--init_from={trained_run_directory}"
    flags = init_flag, make_class_flag("AdapterInBlock")
    initial = train_short_run(color_dataset_root, tmp_path / "adapter", *flags).initial_state
    mlp = "decoder.transformer.h.0.mlp"
    assert torch.equal(initial[f"{mlp}.inner.c_fc.weight"], pretrained[f"{mlp}.c_fc.weight"])
    stderr = capsys.readouterr().err
    assert f"initialized: {mlp}.convolution.weight, {mlp}.convolution.bias\n" in stderr
    flags = init_flag, make_class_flag("Rearranged")
    initial = train_short_run(color_dataset_root, tmp_path / "rearranged", *flags).initial_state
    assert torch.equal(
        initial["vision.layers.0.mlp.fc1.bias"], pretrained["vision.layers.1.mlp.fc1.bias"]
    )
    assert torch.equal(
        initial["vision.layernorm.weight"], 3 * pretrained["vision.layernorm.weight"]
    )
