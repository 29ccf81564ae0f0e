"""Training and evaluation on each device. The weights are random and the data is generated.

A test that is not about CUDA itself also runs on the CPU, with fewer parameter combinations.
"""

import gc
import json
import os
from itertools import cycle, product
from signal import SIGKILL, SIGTERM
from unittest.mock import patch

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer

from benchmarks.workload import write_workload
from fusevqa.commands.main import main
from fusevqa.data.batches import Batch
from fusevqa.devices.hardware import configure_backends, select_hardware
from fusevqa.devices.options import DeviceOptions
from fusevqa.models.execution.cached_inputs import build_collator
from fusevqa.models.execution.cuda_graphs import CudaGraphs
from fusevqa.models.fusion.config import ROLES
from fusevqa.models.fusion.fusions import FUSIONS
from tests.interruptions import (
    CrashAtStep,
    Interruption,
    SimulatedCrash,
    diff_runs,
    train_with_interruptions,
)
from tests.models.execution.equivalence import enable_all_fast_paths
from tests.samples import (
    CONVERGENCE_FLAGS,
    build_tiny_model,
    get_fusion_flags,
    load_checkpoint_weights,
    make_split_batches,
    make_train_command,
    read_dataset_split,
    read_predicted_answers,
    run_eval_command,
    write_color_dataset,
)
from tests.tiny_backbones import save_tiny_backbone
from tests.tiny_baseline import VLMS, save_vlm
from tests.training.helpers import (
    FROZEN_ENCODER_FLAGS,
    TEACHER_FLAGS,
    read_scalars,
    train_in_process,
)

MIXED_PRECISIONS = BF16, FP16 = "bf16-mixed", "16-mixed"
PRECISIONS = ("32-true", *MIXED_PRECISIONS)
# Convergence takes 10 to 30 seconds on one core, so the CPU cases stop early.
TRAINING_FLAGS = {
    "cpu": (
        *CONVERGENCE_FLAGS,
        "--trainer.max_steps=25",
        "--data.batch_size=16",
        "--trainer.log_every_n_steps=1",
        "--model.fusion.grid=2",
    ),
    "cuda": (*CONVERGENCE_FLAGS, "--cuda_graphs=true"),
}


def parametrize_devices(names, *, cpu, cuda):
    """Parametrize `device` and `names`. `cpu` and `cuda` list each device's tuples of values."""
    cases = [pytest.param("cpu", *values) for values in cpu]
    cases += [pytest.param("cuda", *values, marks=pytest.mark.gpu) for values in cuda]
    return pytest.mark.parametrize(f"device, {names}", cases)


in_mixed_precision = parametrize_devices("precision", cpu=[[FP16]], cuda=zip(MIXED_PRECISIONS))
in_every_precision = parametrize_devices("precision", cpu=zip(PRECISIONS), cuda=zip(PRECISIONS))


def get_device_flags(device, precision="32-true"):
    workers = f"--data.num_workers={2 if device == 'cuda' else 0}"
    return [f"--trainer.accelerator={device}", f"--trainer.precision={precision}", workers]


@pytest.fixture
def evaluate_accuracy(color_dataset_root, tmp_path):
    """Return the accuracy of a system: on the CPU in fp32, unless `flags` select a device."""

    def evaluate(system, *flags):
        results = run_eval_command(color_dataset_root, tmp_path / "results", system, *flags)
        return results["systems"][0]["accuracy"]

    return evaluate


@pytest.fixture
def train_and_evaluate(color_dataset_root, tmp_path, evaluate_accuracy, device, precision):
    """Train in `tmp_path / "run"` and return the accuracy, with `device` and `precision`."""

    def run(*flags):
        run_dir, device_flags = tmp_path / "run", get_device_flags(device, precision)
        flags = *device_flags, *TRAINING_FLAGS[device], *flags
        main(make_train_command(color_dataset_root, run_dir, *flags))
        return evaluate_accuracy(run_dir, *device_flags)

    return run


@pytest.mark.slow
@parametrize_devices(
    "kind, precision, frozen",
    cpu=zip(FUSIONS, cycle([FP16]), cycle([False, True, True])),
    cuda=product(FUSIONS, MIXED_PRECISIONS, [False, True]),
)
def test_tiny_model_learns(train_and_evaluate, tmp_path, device, kind, frozen):
    flags = FROZEN_ENCODER_FLAGS if frozen else ()
    accuracy = train_and_evaluate(*get_fusion_flags(kind), *flags)
    first_loss, *_, last_loss = read_scalars(tmp_path / "run", "train/loss").values()
    assert last_loss < first_loss / 2
    if device == "cuda":
        assert accuracy > 90


@pytest.mark.slow
@in_mixed_precision
def test_classifier_learns_with_patch_scores_and_memory(train_and_evaluate):
    flags = [*get_fusion_flags("grounded"), "--model.vision.frozen=true"]
    flags += ["--model.fusion.patch_scores=true", "--model.fusion.memory=50"]
    assert train_and_evaluate(*flags, "--scorer.epochs=5", "--scorer.members=2") > 90


@pytest.mark.slow
@in_mixed_precision
def test_teacher_aligned_classifier_learns(train_and_evaluate):
    flags = ["--scorer.epochs=1", "--scorer.min_steps=50", "--scorer.lr=0.01", "--scorer.members=2"]
    assert train_and_evaluate(*TEACHER_FLAGS, *flags) > 80


@pytest.mark.slow
@in_mixed_precision
def test_adapters_learn(train_and_evaluate, tmp_path, device):
    accuracy = train_and_evaluate(*(f"--model.{role}.lora.r=4" for role in ROLES))
    weights = load_checkpoint_weights(tmp_path / "run")
    assert {bool(weights[name].any()) for name in weights if "lora_B" in name} == {True}
    if device == "cuda":
        # Untrained it scores 0. On random weights, adapters reach 40 to 80 in so few steps.
        assert accuracy > 25


@in_every_precision
def test_gradients_are_clipped_and_the_precision_is_applied(
    color_dataset_root, tmp_path, device, precision
):
    norms, dtypes = [], set()

    class RegisterHooks(Callback):
        def on_train_start(self, trainer, module):
            def record_norm(*_):
                gradients = [parameter.grad for parameter in module.parameters()]
                norms.append(torch.nn.utils.get_total_norm(gradients).item())

            layer = module.model.fusion.fused.fc
            layer.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
            trainer.optimizers[0].register_step_post_hook(record_norm)

    flags = [*get_device_flags(device, precision), "--trainer.gradient_clip_val=0.01"]
    flags += ["--trainer.max_steps=6"]
    train_in_process(color_dataset_root, tmp_path, *flags, callbacks=[RegisterHooks()])
    assert len(norms) >= (1 if precision == FP16 else 6)  # fp16 skips steps that overflow.
    assert norms == pytest.approx([0.01] * len(norms), rel=1e-3)
    assert dtypes == {{BF16: torch.bfloat16, FP16: torch.float16}.get(precision, torch.float32)}


@parametrize_devices("precision", cpu=[[FP16]], cuda=[[FP16]])
def test_overflow_skips_the_step_and_the_loss_scale_resumes(
    color_dataset_root, tmp_path, device, precision
):
    steps = []

    class ForceOverflow(Callback):
        """Gradients that are scaled by 2**40 overflow fp16, but neither bf16 nor fp32."""

        def on_train_batch_start(self, trainer, module, *_):
            self.previous_weight = module.model.fusion.fused.fc.weight.clone()
            if scale := {0: 2.0**4, 1: 2.0**40}.get(trainer.global_step):
                scaler = trainer.precision_plugin.scaler
                scaler.load_state_dict(scaler.state_dict() | {"scale": scale})

        def on_train_batch_end(self, trainer, module, *_):
            is_skipped = torch.equal(self.previous_weight, module.model.fusion.fused.fc.weight)
            steps.append((is_skipped, trainer.precision_plugin.scaler.get_scale()))

    flags = [*get_device_flags(device, precision), "--trainer.accumulate_grad_batches=1"]
    arguments = color_dataset_root, tmp_path, *flags, "--trainer.max_steps=3"
    callbacks = [ForceOverflow(), CrashAtStep(2)]
    with pytest.raises(SimulatedCrash):
        train_in_process(*arguments, "--save_every_steps=1", callbacks=callbacks)
    train_in_process(*arguments, callbacks=[ForceOverflow()])
    assert steps == [(False, 2**4), (True, 2**39), (True, 2**38)]


@pytest.mark.slow
@parametrize_devices(
    "precision, kind, graphs",
    cpu=product(MIXED_PRECISIONS, ["pooled"], [False]),
    cuda=[
        *product(MIXED_PRECISIONS, FUSIONS, [True]),
        *product(MIXED_PRECISIONS, ["tokens"], [False]),
    ],
)
def test_resume_after_signals_is_exact(
    color_dataset_root, tmp_path, device, precision, kind, graphs
):
    flags = [*get_device_flags(device, precision), *get_fusion_flags(kind)]
    flags += ["--trainer.deterministic=true", f"--cuda_graphs={graphs}", "--trainer.max_epochs=2"]
    interruptions = [
        Interruption(SIGTERM, "mid-epoch", occurrence=3),
        Interruption(SIGKILL, "validation", occurrence=2),
    ]
    reference, run_dir = tmp_path / "reference", tmp_path / "run"
    train_with_interruptions([], color_dataset_root, reference, flags=flags)
    exit_codes = train_with_interruptions(interruptions, color_dataset_root, run_dir, flags=flags)
    assert exit_codes == [143, -9]
    assert diff_runs(reference, run_dir) == []


@in_every_precision
def test_cached_grounding_gives_the_plain_loss(color_dataset_root, device, precision):
    model = build_tiny_model(ROLES, "grounded").to(device)
    hardware = select_hardware(
        DeviceOptions(accelerator=device, precision=precision), num_workers=0
    )
    configure_backends(hardware)
    batch = make_split_batches(read_dataset_split(color_dataset_root).with_images(), 100)[0]

    def compute_loss(collate):
        with hardware.autocast():
            return model(hardware.to_device(collate(batch, ["red"] * len(batch.questions)))).loss

    expected = compute_loss(model.preprocessor.collate)
    collator = build_collator(enable_all_fast_paths(model, hardware), [batch], hardware)
    assert len(collator.caches) == 3
    tolerance = 1e-4 if precision == "32-true" else 0.01
    torch.testing.assert_close(compute_loss(collator), expected, atol=0, rtol=tolerance)


@pytest.mark.slow
@in_mixed_precision
def test_the_untrained_systems_answer_every_question(
    baseline_config_path, color_dataset_root, tmp_path, device, precision
):
    strategies = ("greedy_tags", "stochastic", "stochastic_summarized")
    systems = [f"{baseline_config_path},strategy={name},examples.shots=2" for name in strategies]
    systems += [f"vlm_llava,model.name={save_vlm(tmp_path / name, name)}" for name in VLMS]
    run_eval_command(color_dataset_root, tmp_path, *systems, *get_device_flags(device, precision))
    predictions = list(map(read_predicted_answers, tmp_path.glob("raw/*")))
    assert [len(answers) for answers in predictions] == [30] * len(systems)
    assert all(len(set(answers.values())) > 1 for answers in predictions)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "names", "frozen", "compiled"),
    [
        ("pooled", (), (), False),
        ("pooled", (), (), True),
        ("tokens", (), ("decoder",), False),
        ("tokens", ("clip", "clip", "llama"), (), False),
        ("cross_attention", ("siglip", "siglip", "llama"), (), False),
        ("pooled", ("dinov2", "roberta", "llama"), (), False),
        ("tokens", ("deit", "distilbert", "llama"), (), False),
    ],
)
def test_cuda_graphs_match_plain_loss_and_gradients(
    color_dataset_root, tmp_path, kind, names, frozen, compiled
):
    backbones = {
        role: save_tiny_backbone(tmp_path, name) for role, name in zip(ROLES, names, strict=False)
    }
    model = build_tiny_model(frozen, kind, image_size=48 if names else None, **backbones).cuda()
    hardware = select_hardware(DeviceOptions(precision="32-true"))
    configure_backends(hardware)
    split = read_dataset_split(color_dataset_root, "train").with_images()
    # Shapes grow, shrink and recur: many narrow rows, a few wide ones, and 35 to be padded.
    narrow = np.unique(split.photo_of_question, return_index=True)[1]
    row_sets = np.arange(7), narrow, np.arange(6, 16), narrow, np.arange(86), np.arange(7)
    batches = [Batch.from_rows(split, rows) for rows in row_sets]
    batches[2].questions[:4] = ["Is it a long question, this one here?"] * 4

    def accumulate_gradients():
        model.zero_grad()
        losses = []
        for batch in batches:
            inputs = model.preprocessor.collate(batch, batch.question_types)
            losses.append(model(hardware.to_device(inputs)).loss / 10)
            losses[-1].backward()
        return losses, {name: weight.grad for name, weight in model.named_parameters()}

    expected = accumulate_gradients()
    model.enable_fast_paths(hardware, training=True, cuda_graphs=True, compiled=compiled)
    torch.testing.assert_close(accumulate_gradients(), expected, atol=1e-3, rtol=1e-3)
    graphs_by_backbone = model.fast_paths.cuda_graphs.values()
    assert [len(graphs.captures) > 1 for graphs in graphs_by_backbone] == [True] * 3


@pytest.mark.gpu
def test_each_replay_draws_new_dropout():
    model, hardware = build_tiny_model().cuda().train(), select_hardware(DeviceOptions())
    graphs = CudaGraphs(model.text, hardware)
    tokens = torch.ones(4, 32, dtype=torch.int64, device="cuda")
    first = graphs(input_ids=tokens).last_hidden_state
    first.sum().backward()
    assert not torch.equal(first, graphs(input_ids=tokens).last_hidden_state)


@pytest.mark.gpu
def test_two_forward_passes_before_backward_give_the_eager_gradients():
    text = build_tiny_model().text.cuda()
    hardware = select_hardware(DeviceOptions(precision="32-true"))
    token_ids = torch.randint(2, 200, (2, 4, 32), device="cuda")

    def compute_gradients(encoder):
        first, second = (encoder(input_ids=ids).last_hidden_state for ids in token_ids)
        return torch.autograd.grad((first * second).mean(), list(text.parameters()))

    actual, expected = compute_gradients(CudaGraphs(text, hardware)), compute_gradients(text)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.slow
def test_fp32_answers_equal_the_cpus_at_any_batch_size(
    trained_run_directory, color_dataset_root, tmp_path
):
    run_eval_command(color_dataset_root, tmp_path / "cpu", trained_run_directory)
    expected = read_predicted_answers(tmp_path / "cpu/raw/mine.json")
    for size in (1, 100):
        run_eval_command(
            color_dataset_root,
            tmp_path / str(size),
            trained_run_directory,
            *get_device_flags("cuda"),
            f"--data.batch_size={size}",
        )
        assert read_predicted_answers(tmp_path / f"{size}/raw/mine.json") == expected


@pytest.mark.gpu
@pytest.mark.slow
def test_graphs_train_under_ddp(color_dataset_root, tmp_path, monkeypatch, evaluate_accuracy):
    def build_ddp_trainer(**settings):
        return Trainer(**settings | {"strategy": "ddp"})

    monkeypatch.setattr("fusevqa.training.trainer.Trainer", build_ddp_trainer)
    flags = [*get_device_flags("cuda"), *TRAINING_FLAGS["cuda"]]
    flags += ["--data.batch_size=24", "--trainer.accumulate_grad_batches=2"]
    with patch.dict(os.environ):
        main(make_train_command(color_dataset_root, tmp_path / "run", *flags))
    torch.distributed.destroy_process_group()
    assert evaluate_accuracy(tmp_path / "run") > 90


@pytest.mark.gpu
@pytest.mark.full_size
@pytest.mark.slow
@pytest.mark.parametrize("precision", MIXED_PRECISIONS)
def test_a_full_size_model_trains_and_its_checkpoint_loads_on_a_cpu(
    tmp_path, evaluate_accuracy, precision
):
    # One long epoch, since each one's end writes 4 GB.
    data_root = write_color_dataset(tmp_path / "vqa", train_image_count=3000)
    flags = [
        f"--model.{role}.{option}" for role in ROLES for option in ("name=random:base", "lr=1e-4")
    ]
    flags += [*get_device_flags("cuda", precision), "--cuda_graphs=true", "--model.fusion.lr=3e-4"]
    flags += ["--trainer.max_steps=200", "--trainer.accumulate_grad_batches=2"]
    main(make_train_command(data_root, run_dir := tmp_path / "run", *flags, "--data.batch_size=16"))
    assert {weight.dtype for weight in load_checkpoint_weights(run_dir).values()} == {torch.float32}
    manifest = json.loads((run_dir / "best/fusevqa.json").read_text())
    assert manifest["training"]["validation"]["accuracy"] > 60
    assert evaluate_accuracy(run_dir / "last.ckpt") > 60


@pytest.mark.gpu
@pytest.mark.full_size
@pytest.mark.slow
def test_the_recommended_recipe_fits_in_16_gb(tmp_path):
    write_workload(tmp_path / "vqa", 20_000, None)
    flags = [f"--model.{role}.name=random:base" for role in ROLES]
    flags += [f"--data.root={tmp_path / 'vqa'}", f"--run_dir={tmp_path / 'run'}"]
    gc.collect()
    torch.cuda.empty_cache()
    # A 16 GB T4 has 14.6 GiB, and CUDA's own context takes some of it.
    torch.cuda.set_per_process_memory_fraction(14 * 2**30 / torch.cuda.mem_get_info()[1])
    torch.cuda.reset_peak_memory_stats()
    try:
        main(["train", "--config=vqav2", *flags, "--cuda_graphs=false", "--trainer.max_epochs=1"])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    print(f"peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
    assert (tmp_path / "run/best").is_dir()
