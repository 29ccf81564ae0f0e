import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from fusevqa.commands.main import main
from fusevqa.data.batches import BatchPlan
from fusevqa.devices import distributed
from fusevqa.devices.launcher import configure_launch
from fusevqa.devices.options import DeviceOptions
from fusevqa.models.fusion.model import FusionModel
from fusevqa.training.data_module import ImageBatchSampler
from tests.interruptions import build_srun_environment, launch_ranks
from tests.samples import (
    CPU_HARDWARE,
    REPO_ROOT,
    build_tiny_model,
    get_fusion_flags,
    load_checkpoint_weights,
    make_train_command,
    read_predicted_answers,
    run_eval_command,
)
from tests.training.helpers import read_scalars, read_validations


def make_eval_command(data_root, output_directory, *arguments):
    flags = ["--trainer.accelerator=cpu", "--trainer.precision=32-true"]
    return ["eval", *arguments, *flags, f"--data.root={data_root}", f"--out={output_directory}"]


@pytest.mark.parametrize("world_size", [2, 3, 50])
def test_ranks_get_equal_batch_counts_and_each_question_once(monkeypatch, world_size):
    question_counts = np.random.default_rng(0).geometric(0.3, 61)
    sampler, rows = ImageBatchSampler(BatchPlan(question_counts, 16, 0), 0, world_size), []
    for rank in range(world_size):
        monkeypatch.setattr(
            distributed, "get_rank_shard", lambda items, rank=rank: items[rank::world_size]
        )
        assert len(list(sampler)) == len(sampler)
        rows += [row for spec in sampler if not spec.is_padding for row in spec.rows]
    assert sorted(rows) == list(range(question_counts.sum()))


@pytest.mark.slow
def test_two_ranks_train_several_seeds(color_dataset_root, tmp_path):
    """Lightning starts the second process only once, for all seeds."""
    command = make_train_command(
        color_dataset_root, tmp_path, "--seeds=0,1", "--trainer.max_steps=2"
    )
    subprocess.run(
        [sys.executable, REPO_ROOT / "train.py", *command[1:], "--trainer.devices=2"],
        check=True,
        timeout=600,
    )
    (system,) = run_eval_command(color_dataset_root, tmp_path / "results", tmp_path)["systems"]
    assert len({seed["description"]["sha256"] for seed in system["seeds"]}) == 2


@pytest.mark.slow
def test_two_ranks_match_gradient_accumulation(color_dataset_root, tmp_path):
    """Both runs take two batches per step, without dropout. The batches differ in size."""
    model = build_tiny_model()
    for config, names in (
        (model.text.config, ["hidden_dropout_prob", "attention_probs_dropout_prob"]),
        (model.decoder.config, ["resid_pdrop", "embd_pdrop", "attn_pdrop"]),
    ):
        config.update(dict.fromkeys(names, 0.0))
    model.save_pretrained(source := tmp_path / "source")
    flags = [f"--init_from={source}", "--model.fusion.dropout=0", "--data.batch_size=40"]
    flags += ["--data.val_limit=29", "--trainer.max_steps=4", "--trainer.gradient_clip_val=0.001"]
    single_dir, ddp_dir = tmp_path / "single", tmp_path / "ddp"
    main(
        make_train_command(
            color_dataset_root, single_dir, *flags, "--trainer.accumulate_grad_batches=2"
        )
    )
    assert launch_ranks(make_train_command(color_dataset_root, ddp_dir, *flags), world_size=2) == [
        0,
        0,
    ]
    expected = load_checkpoint_weights(single_dir)
    torch.testing.assert_close(load_checkpoint_weights(ddp_dir), expected, atol=1e-4, rtol=0)
    initial_weight = FusionModel.from_pretrained(source).fusion.fused.fc.weight
    assert (expected["model.fusion.fused.fc.weight"] - initial_weight).abs().max() > 3e-3
    assert [result["questions"] for result in read_validations(ddp_dir)] == [29, 29]
    expected_losses = read_scalars(single_dir, "val/loss")
    assert read_scalars(ddp_dir, "val/loss") == pytest.approx(expected_losses, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [5, 100])
def test_evaluation_on_two_ranks_matches_one_for_an_odd_question_count(
    trained_run_directory,
    baseline_config_path,
    color_dataset_root,
    tmp_path,
    batch_size,
    cache_directory,
):
    arguments = [
        trained_run_directory,
        f"shuffled:{trained_run_directory}",
        f"{baseline_config_path},examples.shots=8",
    ]
    arguments += ["--limit=29", f"--data.batch_size={batch_size}"]
    assert launch_ranks(
        make_eval_command(color_dataset_root, tmp_path, *arguments), world_size=2
    ) == [0, 0]
    actual = json.loads((tmp_path / "results.json").read_text())["systems"]
    shards = cache_directory.glob("captions/*/*.jsonl")
    digests = [json.loads(line)["digest"] for path in shards for line in path.open("rb")]
    assert len(set(digests)) == len(digests) > 24  # No image is captioned twice.
    expected = run_eval_command(color_dataset_root, tmp_path / "single", *arguments)["systems"]
    for key in ("questions", "accuracy", "interval", "by_question_type"):
        assert [system[key] for system in actual] == [system[key] for system in expected]
    assert actual[0]["questions"] == 29
    confidences, expected_confidences = (
        pd.read_csv(directory / "questions.csv").filter(like="_confidence").to_numpy()
        for directory in (tmp_path, tmp_path / "single")
    )
    assert confidences.shape == (29, len(expected))
    assert confidences == pytest.approx(expected_confidences, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "classifier_epochs"), [("tokens", 0), ("grounded", 1)])
def test_the_command_launches_the_other_ranks(
    color_dataset_root, tmp_path, monkeypatch, kind, classifier_epochs
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    flags = ["--trainer.devices=2", "--model.vision.frozen=true", "--data.val_limit=29"]
    flags += [*get_fusion_flags(kind), "--model.gradient_checkpointing=true", "--data.batch_size=7"]
    flags += [f"--scorer.epochs={classifier_epochs}"]
    _, *arguments = make_train_command(color_dataset_root, tmp_path / "run", *flags)
    subprocess.run([sys.executable, REPO_ROOT / "train.py", *arguments], check=True, timeout=200)
    result = read_validations(tmp_path / "run")[-1]
    (system,) = run_eval_command(
        color_dataset_root, tmp_path, tmp_path / "run/last.ckpt", "--limit=29"
    )["systems"]
    assert result["questions"] == 29
    assert result["accuracy"] == pytest.approx(system["accuracy"])


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        ({"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "2"}, [], "has 2 processes, not 1"),
        (
            {"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "4", "SLURM_STEP_ID": "0"},
            ["--trainer.devices=2"],
            "4 processes",
        ),
        (build_srun_environment(0, tasks=4, nodes=2), ["--trainer.devices=4"], "--nodes=2"),
        ({}, ["--trainer.num_nodes=2"], "launched by torchrun or srun"),
    ],
)
def test_a_job_size_mismatch_is_rejected(
    color_dataset_root, tmp_path, run_failing_command, monkeypatch, variables, flags, message
):
    monkeypatch.setattr(os, "environ", os.environ | variables)
    assert message in run_failing_command(*make_train_command(color_dataset_root, tmp_path, *flags))


@pytest.mark.parametrize(
    "variables",
    [{"SLURM_NTASKS": "1", "SLURM_STEP_ID": "0"}, {"SLURM_NTASKS": "2"}],
    ids=["srun with one task", "sbatch without srun"],
)
def test_a_single_slurm_process_launches_the_other_ranks(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", os.environ | variables)
    (environment,) = configure_launch(DeviceOptions(devices=2), CPU_HARDWARE)["plugins"]
    assert not environment.creates_processes_externally


@pytest.mark.slow
@pytest.mark.parametrize(("tasks", "nodes"), [(2, 1), (4, 2)])
def test_srun_with_one_device_per_task_matches_a_plain_launch(
    color_dataset_root, tmp_path, tasks, nodes
):
    """CPU tasks join the process group in the same way as tasks that see one GPU each."""
    flags = ["--trainer.max_steps=2", "--data.batch_size=8", "--data.val_limit=29"]
    srun_command = make_train_command(color_dataset_root, tmp_path / "srun", *flags)
    assert launch_ranks(srun_command, tasks, srun_nodes=nodes) == [0] * tasks
    assert (
        launch_ranks(make_train_command(color_dataset_root, tmp_path / "plain", *flags), tasks)
        == [0] * tasks
    )
    weights = (
        load_checkpoint_weights(tmp_path / "srun"),
        load_checkpoint_weights(tmp_path / "plain"),
    )
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)

    arguments = [tmp_path / "srun", "--limit=29", "--data.batch_size=5"]
    eval_command = make_eval_command(color_dataset_root, tmp_path / "distributed", *arguments)
    assert launch_ranks(eval_command, tasks, srun_nodes=nodes) == [0] * tasks
    run_eval_command(color_dataset_root, tmp_path / "single", *arguments)
    expected = read_predicted_answers(tmp_path / "single/raw/srun.json")
    assert read_predicted_answers(tmp_path / "distributed/raw/srun.json") == expected
    assert len(expected) == 29
