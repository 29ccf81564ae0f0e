import errno
import shutil
from dataclasses import replace
from signal import SIGINT, SIGKILL, SIGTERM

import pytest
import torch
import yaml

from fusevqa.code_version import get_code_version
from fusevqa.commands.main import main
from fusevqa.data.images import ImageRef
from fusevqa.errors import InputError
from fusevqa.files import compute_content_digest
from fusevqa.models.fusion.model import FusionModel
from fusevqa.training.resume import SavedRun
from fusevqa.training.run_directory import RunDirectory
from tests.interruptions import (
    BASE_FLAGS,
    Interruption,
    SimulatedCrash,
    diff_runs,
    launch_ranks,
    train_with_interruptions,
)
from tests.samples import (
    FIRST_IMAGE_PATH,
    TINY_DUAL_ENCODER,
    VAL_QUESTIONS_FILE,
    build_tiny_model,
    edit_json,
    get_fusion_flags,
    make_train_command,
    run_eval_command,
)
from tests.training.helpers import (
    CLASSIFIER_FLAGS,
    FROZEN_ENCODER_FLAGS,
    IN_PROCESS_FLAGS,
    read_saved_step,
    read_scalars,
    train_in_process,
    train_until_crash,
)


@pytest.fixture(scope="module")
def shared_interrupted_run(color_dataset_root, tmp_path_factory):
    return train_until_crash(
        color_dataset_root, tmp_path_factory.mktemp("interrupted") / "run", step=11
    )


@pytest.fixture
def interrupted_run(shared_interrupted_run, tmp_path):
    return shutil.copytree(shared_interrupted_run, tmp_path / "moved")


def edit_first_question(data_root):
    edit_json(
        data_root / VAL_QUESTIONS_FILE, lambda file: file["questions"][0].update(question="Other?")
    )


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2])
def test_resume_after_signals_is_exact(color_dataset_root, tmp_path, world_size):
    interruptions = [
        Interruption(SIGTERM, "mid-epoch", occurrence=3, rank=world_size - 1),
        Interruption(SIGKILL, "export"),
        Interruption(SIGINT, "validation", occurrence=2),
        Interruption(SIGKILL, "epoch end"),
        Interruption(SIGKILL, "checkpoint write"),
    ]
    train_with_interruptions([], color_dataset_root, tmp_path / "reference", world_size)
    exit_codes = train_with_interruptions(
        interruptions, color_dataset_root, tmp_path / "run", world_size
    )
    assert exit_codes == [143, -9, 130, -9, -9]
    assert diff_runs(tmp_path / "reference", tmp_path / "run") == []


def test_sigterm_finishes_and_saves_the_current_step(color_dataset_root, tmp_path):
    interruption = Interruption(SIGTERM, "mid-epoch", occurrence=3)
    launch_ranks(
        make_train_command(color_dataset_root, tmp_path, *BASE_FLAGS), interruption=interruption
    )
    assert read_saved_step(tmp_path) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--trainer.val_check_interval=3", "--trainer.check_val_every_n_epoch=2"],
        ["--trainer.precision=bf16-mixed", "--model.vision.frozen=true", "--trainer.max_steps=9"],
        ["--trainer.precision=bf16-mixed", "--trainer.max_steps=4"],
        ["--model.fusion.kind=tokens", "--model.text.frozen=true", "--trainer.max_steps=5"],
        [
            "--model.fusion.kind=cross_attention",
            "--model.fusion.match=true",
            "--trainer.max_steps=4",
        ],
        [*get_fusion_flags("grounded"), "--model.vision.frozen=true", "--trainer.max_steps=9"],
        ["--model.fusion.product=8", "--trainer.max_steps=3"],
        [
            f"--model.fusion.teacher={TINY_DUAL_ENCODER}",
            "--trainer.max_steps=3",
            *FROZEN_ENCODER_FLAGS,
        ],
    ],
)
def test_resume_after_a_crash_at_every_step_is_exact(color_dataset_root, tmp_path, flags):
    flags = [*flags, "--save_every_steps=1", "--trainer.max_epochs=2", "--data.batch_size=12"]
    reference = train_in_process(color_dataset_root, tmp_path / "reference", *flags)
    for step in range(1, read_saved_step(reference)):
        train_until_crash(color_dataset_root, tmp_path / "run", step, *flags)
    main(["train", "--resume", str(tmp_path / "run")])
    assert diff_runs(reference, tmp_path / "run") == []


def test_a_crash_before_the_calibration_is_saved_leaves_the_run_unfinished(
    color_dataset_root, tmp_path, monkeypatch
):
    def crash(*_):
        raise SimulatedCrash

    flag = "--trainer.max_steps=2"
    reference = train_in_process(color_dataset_root, tmp_path / "reference", flag)
    with monkeypatch.context() as patch:
        patch.setattr("fusevqa.training.train.write_calibration", crash)
        with pytest.raises(SimulatedCrash):
            train_in_process(color_dataset_root, tmp_path / "run", flag)
    assert diff_runs(reference, train_in_process(color_dataset_root, tmp_path / "run", flag)) == []
    assert torch.load(tmp_path / "run/last.ckpt", weights_only=True)["fusevqa"]["calibration"]


@pytest.mark.slow
def test_paths_and_num_workers_may_change(
    interrupted_run, writable_dataset_root, color_dataset_root, tmp_path
):
    reference = train_in_process(color_dataset_root, tmp_path / "reference")
    main(
        [
            "train",
            f"--resume={interrupted_run}",
            f"--data.root={writable_dataset_root}",
            "--data.num_workers=2",
        ]
    )
    assert diff_runs(reference, interrupted_run) == []


def test_skipped_batches_are_not_loaded(color_dataset_root, tmp_path, monkeypatch):
    train_until_crash(color_dataset_root, tmp_path, 5, "--trainer.max_epochs=1")
    opened_names, original_open = [], ImageRef.open

    def record_open(image, *_):
        opened_names.append(image.member)
        return original_open(image)

    monkeypatch.setattr(ImageRef, "open", record_open)
    main(["train", f"--resume={tmp_path}"])
    assert 0 < sum("train" in name for name in opened_names) < 36 / 3


def test_resuming_a_finished_run_changes_nothing(trained_run_directory, capsys):
    before = compute_content_digest(trained_run_directory), trained_run_directory.stat().st_mtime_ns
    main(["train", f"--resume={trained_run_directory}"])
    assert "already finished" in capsys.readouterr().err
    assert (
        compute_content_digest(trained_run_directory),
        trained_run_directory.stat().st_mtime_ns,
    ) == before


def test_a_finished_run_can_be_extended(trained_run_directory, tmp_path):
    extended = shutil.copytree(trained_run_directory, tmp_path / "extended")
    flags = ["--trainer.max_steps=153", "--trainer.log_every_n_steps=1"]
    main(["train", f"--resume={extended}", *flags])
    learning_rates = read_scalars(extended, "learning_rate/decoder")
    expected = [remaining_steps / 13800 for remaining_steps in (3, 2, 1)]
    assert [learning_rates[step] for step in (151, 152, 153)] == pytest.approx(expected)
    assert 10 in learning_rates


def test_a_run_records_its_code_version(trained_run_directory):
    expected = get_code_version()
    assert SavedRun.read(RunDirectory(trained_run_directory)).record.code_version == expected
    assert FusionModel.from_pretrained(trained_run_directory).code_version == expected
    hyperparameters = yaml.safe_load(
        (trained_run_directory / "tensorboard/hparams.yaml").read_text()
    )
    assert hyperparameters["code_version"] == str(expected)


@pytest.mark.parametrize("crash_step", [0, 5], ids=["classifier.ckpt", "last.ckpt"])
def test_resuming_with_other_code_is_reported_once(
    color_dataset_root, tmp_path, monkeypatch, capsys, crash_step
):
    old_version = replace(get_code_version(), version=f"0.0.{crash_step}", source_digest="0")
    with monkeypatch.context() as patch:
        patch.setattr("fusevqa.training.plan.get_code_version", lambda: old_version)
        train_until_crash(
            color_dataset_root, tmp_path, crash_step, *CLASSIFIER_FLAGS, "--trainer.max_steps=6"
        )
    capsys.readouterr()
    main(["train", f"--resume={tmp_path}"])
    assert capsys.readouterr().err.count(str(old_version)) == 1
    assert SavedRun.read(RunDirectory(tmp_path)).record.code_version == get_code_version()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model.text.lr=0.5", "--model.text.lr was 0.001, not 0.5"),
        ("--data.batch_size=9", "--data.batch_size was 8, not 9"),
        ("--seed=1", "--seed was 0, not 1"),
        ("--trainer.devices=2", "--trainer.devices was 1, not 2"),
        ("--trainer.precision=bf16", "--trainer.precision was 32-true, not bf16-mixed"),
        ("--trainer.max_epochs=2", "can be extended, but not shortened"),
        ("--init_from=checkpoints/other", "--init_from was None, not checkpoints/other"),
        ("--run_dir=elsewhere", "--run_dir"),
    ],
)
def test_an_option_that_changes_the_result_is_rejected(
    interrupted_run, run_failing_command, flag, message
):
    before = compute_content_digest(interrupted_run)
    assert message in run_failing_command("train", "--resume", interrupted_run, flag)
    assert compute_content_digest(interrupted_run) == before


def test_changed_data_is_rejected(
    interrupted_run, trained_run_directory, writable_dataset_root, run_failing_command
):
    edit_first_question(writable_dataset_root)
    for run_dir in (interrupted_run, trained_run_directory):
        assert "differ from those" in run_failing_command(
            "train", "--resume", run_dir, "--data.root", writable_dataset_root
        )


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
def test_a_failed_write_keeps_the_previous_checkpoint(
    interrupted_run, run_failing_command, monkeypatch, code
):
    def save_partially(checkpoint, file):
        file.write(b"partial")
        raise OSError(code, errno.errorcode[code])

    before = compute_content_digest(interrupted_run / "last.ckpt")
    monkeypatch.setattr(torch, "save", save_partially)
    assert f"last.ckpt: {errno.errorcode[code]}" in run_failing_command(
        "train", "--resume", interrupted_run
    )
    assert compute_content_digest(interrupted_run / "last.ckpt") == before
    assert not list(interrupted_run.glob(".*.tmp"))


def test_save_every_minutes_triggers_a_save(color_dataset_root, tmp_path):
    assert (
        read_saved_step(
            train_until_crash(color_dataset_root, tmp_path, 3, "--save_every_minutes=0")
        )
        == 3
    )


def test_a_truncated_checkpoint_is_not_overwritten(interrupted_run, run_failing_command):
    checkpoint = interrupted_run / "last.ckpt"
    checkpoint.write_bytes(checkpoint.read_bytes()[:9000])
    assert "truncated" in run_failing_command("train", "--resume", interrupted_run)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["question", "image", "initial weights"])
def test_a_finished_run_detects_changed_inputs(
    trained_run_directory, writable_dataset_root, tmp_path, run_failing_command, change
):
    source = shutil.copytree(trained_run_directory / "best", tmp_path / "source")
    flags = ["--trainer.max_steps=1", f"--init_from={source}"]
    main(command := make_train_command(writable_dataset_root, tmp_path / "run", *flags))
    if change == "question":
        edit_first_question(writable_dataset_root)
    elif change == "image":
        (writable_dataset_root / FIRST_IMAGE_PATH).write_bytes(
            (writable_dataset_root / FIRST_IMAGE_PATH).read_bytes() + b"\0"
        )
    else:
        build_tiny_model().save_pretrained(source)
    assert (
        "other weights" if change == "initial weights" else "differ from"
    ) in run_failing_command(*command)


@pytest.mark.slow
def test_initial_weights_are_identified_by_content(
    trained_run_directory, color_dataset_root, tmp_path, run_failing_command
):
    source = shutil.copytree(trained_run_directory / "best/text", tmp_path / "a/text")
    other_source = shutil.copytree(trained_run_directory / "best/text", tmp_path / "b/text")
    edit_json(other_source / "config.json", lambda config: config.update(hidden_dropout_prob=0))
    train_until_crash(color_dataset_root, tmp_path / "run", 6, f"--model.text.name={source}")
    command = make_train_command(color_dataset_root, tmp_path / "run", *IN_PROCESS_FLAGS)
    assert "--model.text.name was" in run_failing_command(
        *command, f"--model.text.name={other_source}"
    )
    (tmp_path / "run/config.yaml").unlink()
    main([*command, f"--model.text.name={source.rename(tmp_path / 'moved')}"])
    assert read_saved_step(tmp_path / "run") > 6


def test_a_directory_cannot_be_both_a_run_and_an_export(
    trained_run_directory, color_dataset_root, tmp_path, run_failing_command
):
    export = shutil.copytree(trained_run_directory / "best", tmp_path / "export")
    command = make_train_command(color_dataset_root, export, f"--init_from={export}")
    assert "contains an exported model" in run_failing_command(*command)
    with pytest.raises(InputError, match="a run directory"):
        build_tiny_model().save_pretrained(shutil.copytree(trained_run_directory, tmp_path / "run"))
    build_tiny_model().save_pretrained(both := tmp_path / "both")  # Release 0.1.0 allowed this.
    shutil.copytree(trained_run_directory, both, dirs_exist_ok=True)
    assert FusionModel.from_pretrained(both).trained_on
    (system,) = run_eval_command(
        color_dataset_root, tmp_path, both / "fusevqa.json", "--data.split=train"
    )["systems"]
    assert (system["name"], system["photos_trained_on"]) == ("both", 0)


@pytest.mark.slow
def test_changed_initial_weights_block_the_original_command_but_not_resume(
    trained_run_directory, color_dataset_root, tmp_path, run_failing_command
):
    source = shutil.copytree(trained_run_directory / "best", tmp_path / "source")
    flag, run_dir = f"--init_from={source}", tmp_path / "run"
    train_until_crash(color_dataset_root, run_dir, 6, flag)
    (source / "trained_on.safetensors").unlink()
    train_until_crash(color_dataset_root, run_dir, 11, flag)
    build_tiny_model().save_pretrained(source)
    assert "other weights" in run_failing_command(
        *make_train_command(color_dataset_root, run_dir, *IN_PROCESS_FLAGS, flag)
    )
    main(["train", f"--resume={run_dir}"])
    assert read_saved_step(run_dir) > 11
