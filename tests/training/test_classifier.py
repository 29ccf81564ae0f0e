"""The answer classifier stage (`--scorer.*`), and the memory that is filled before it."""

import copy
import json
import os
import shutil
from functools import partial
from signal import SIGKILL, SIGTERM

import pytest
import torch

from fusevqa.commands.main import main
from fusevqa.models.fusion.fusions.ensemble import ClassifierEnsemble
from fusevqa.models.fusion.model import FusionModel
from fusevqa.training.modules import ClassifierModule
from tests.interruptions import (
    BASE_FLAGS,
    Interruption,
    SimulatedCrash,
    diff_runs,
    launch_ranks,
    train_with_interruptions,
)
from tests.samples import (
    CONVERGENCE_FLAGS,
    build_tiny_model,
    get_fusion_flags,
    make_split_batches,
    make_train_command,
    read_dataset_split,
    run_eval_command,
    write_csv,
)
from tests.training.helpers import (
    CLASSIFIER_FLAGS,
    GROUNDED_FLAGS,
    IN_PROCESS_FLAGS,
    read_csv_log,
    read_saved_step,
    read_scalars,
    train_in_process,
    train_until_crash,
)

BATCHES_PER_EPOCH = 13  # With the batch size of `BASE_FLAGS`.
CLASSIFIER_STEPS = 2 * 2 * BATCHES_PER_EPOCH  # `CLASSIFIER_FLAGS` has 2 members and 2 epochs.
LOGGED_RUN_FLAGS = (
    *CLASSIFIER_FLAGS,
    "--trainer.max_steps=7",
    "--trainer.logger=[CSVLogger, TensorBoardLogger]",
)


@pytest.fixture(scope="module")
def reference_run(color_dataset_root, tmp_path_factory):
    return train_in_process(
        color_dataset_root, tmp_path_factory.mktemp("reference"), *LOGGED_RUN_FLAGS
    )


@pytest.fixture(scope="module")
def shared_interrupted_run(color_dataset_root, tmp_path_factory):
    """A run that crashed after the classifier stage, and has no last.ckpt."""
    return train_until_crash(
        color_dataset_root, tmp_path_factory.mktemp("interrupted"), 4, *LOGGED_RUN_FLAGS
    )


@pytest.fixture
def interrupted_run(shared_interrupted_run, tmp_path):
    return shutil.copytree(shared_interrupted_run, tmp_path / "run")


def crash_classifier_at(step, monkeypatch):
    """Return a list that receives each step that runs."""
    original_step, executed_steps = ClassifierModule.training_step, []

    def training_step(module, batch, batch_idx):
        if module.global_step == step:
            raise SimulatedCrash
        executed_steps.append(module.global_step)
        return original_step(module, batch, batch_idx)

    monkeypatch.setattr(ClassifierModule, "training_step", training_step)
    return executed_steps


def record_classifier_batches(output_directory):
    """Make this rank write the rows of each batch and its final weights, for the parent to read."""
    rank, batches = os.environ["LOCAL_RANK"], []

    def on_train_batch_start(module, batch, batch_idx):
        batches.append(batch.rows.tolist())

    def on_train_end(module):
        (output_directory / f"rows{rank}.json").write_text(json.dumps(batches))
        torch.save(module.state_dict(), output_directory / f"weights{rank}.pt")

    ClassifierModule.on_train_batch_start = on_train_batch_start
    ClassifierModule.on_train_end = on_train_end


@pytest.mark.slow
@pytest.mark.parametrize(
    ("epochs", "members", "should_learn"), [(0, 1, False), (25, 1, True), (25, 2, True)]
)
def test_the_classifier_alone_learns_the_answers(
    color_dataset_root, tmp_path, epochs, members, should_learn
):
    flags = [f"--scorer.epochs={epochs}", f"--scorer.members={members}", "--scorer.lr=0.01"]
    flags += ["--data.batch_size=48", "--trainer.max_steps=1"]
    main(make_train_command(color_dataset_root, tmp_path, *GROUNDED_FLAGS, *flags))
    model = FusionModel.from_pretrained(tmp_path)
    split = read_dataset_split(color_dataset_root).with_images()
    answers = [references[0] for references in split.get_column("references")]
    inputs = model.preprocessor.collate(make_split_batches(split, 100)[0], answers)
    with torch.no_grad():
        loss = model.prefix_of(inputs).answer_scores.compute_loss(inputs.answers)
    assert (loss < 0.4) == should_learn


@pytest.mark.slow
def test_the_decoder_generates_answers_outside_the_vocabulary(color_dataset_root, tmp_path):
    flags = [
        "--model.fusion.listed_answers=2",
        "--scorer.epochs=10",
        "--scorer.lr=0.01",
        *CONVERGENCE_FLAGS,
    ]
    main(make_train_command(color_dataset_root, tmp_path / "run", *GROUNDED_FLAGS, *flags))
    (system,) = run_eval_command(color_dataset_root, tmp_path / "out", tmp_path / "run/last.ckpt")[
        "systems"
    ]
    assert system["accuracy"] > 60  # The two vocabulary answers alone score 40.


def test_the_loss_and_each_members_schedule_are_logged(reference_run):
    expected_steps = [*range(3, CLASSIFIER_STEPS, 3), CLASSIFIER_STEPS]
    losses = read_scalars(reference_run, "classifier/loss")
    assert list(losses) == expected_steps
    assert losses[24] < losses[3]
    # Each member has 26 steps, of which 3 are warmup.
    learning_rates = read_scalars(reference_run, "classifier/learning_rate")
    actual = [learning_rates[step] for step in (3, 24, 27, 30, 52)]
    assert actual == pytest.approx([1e-3, 3e-3 / 23, 1e-3 / 3, 1e-3, 1e-3 / 23])
    csv_steps = [int(row["step"]) for row in read_csv_log(reference_run) if row["classifier/loss"]]
    assert csv_steps == expected_steps
    assert list(read_scalars(reference_run, "train/loss")) == [3, 6, 7]


def test_the_checkpoint_is_saved_after_the_stage_and_replaced_by_last_ckpt(
    interrupted_run, reference_run, monkeypatch
):
    assert read_saved_step(interrupted_run, "classifier.ckpt") == CLASSIFIER_STEPS
    assert not (interrupted_run / "last.ckpt").exists()
    executed_steps = crash_classifier_at(None, monkeypatch)
    main(["train", f"--resume={interrupted_run}"])
    assert executed_steps == []
    assert not (interrupted_run / "classifier.ckpt").exists()
    assert diff_runs(reference_run, interrupted_run) == []
    assert read_csv_log(interrupted_run) == read_csv_log(reference_run)


@pytest.mark.slow
def test_resume_after_crashes_in_both_stages_is_exact(
    color_dataset_root, reference_run, tmp_path, monkeypatch
):
    flags = [*LOGGED_RUN_FLAGS, "--save_every_steps=13"]
    # The saves are at the end of an epoch, and between the two members.
    for crash_step, expected_start in ((20, 0), (30, 13), (40, 26)):
        with monkeypatch.context() as patch:
            executed_steps = crash_classifier_at(crash_step, patch)
            with pytest.raises(SimulatedCrash):
                train_in_process(color_dataset_root, tmp_path, *flags)
        assert executed_steps == list(range(expected_start, crash_step))
    train_until_crash(color_dataset_root, tmp_path, 6, *LOGGED_RUN_FLAGS)
    assert read_saved_step(tmp_path) == 5
    assert diff_runs(reference_run, train_in_process(color_dataset_root, tmp_path, *flags)) == []
    assert read_csv_log(tmp_path) == read_csv_log(reference_run)


@pytest.mark.slow
def test_sigterm_saves_the_current_classifier_step(color_dataset_root, tmp_path):
    command = make_train_command(color_dataset_root, tmp_path, *BASE_FLAGS, *CLASSIFIER_FLAGS)
    interruption = Interruption(SIGTERM, "classifier step", occurrence=7)
    assert launch_ranks(command, interruption=interruption) == [143]
    assert read_saved_step(tmp_path, "classifier.ckpt") == 7


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2])
def test_resume_after_signals_in_the_classifier_stage_is_exact(
    color_dataset_root, tmp_path, world_size
):
    flags = [*CLASSIFIER_FLAGS, "--trainer.max_steps=2", "--model.fusion.memory=9"]
    interruptions = [
        Interruption(SIGTERM, "classifier step", occurrence=4, rank=world_size - 1),
        Interruption(SIGKILL, "classifier step", occurrence=14),
        Interruption(SIGKILL, "checkpoint write"),
    ]
    train_with_interruptions([], color_dataset_root, tmp_path / "reference", world_size, flags)
    exit_codes = train_with_interruptions(
        interruptions, color_dataset_root, tmp_path / "run", world_size, flags
    )
    assert exit_codes == [143, -9, -9]
    assert diff_runs(tmp_path / "reference", tmp_path / "run") == []


@pytest.mark.slow
@pytest.mark.parametrize("members", [1, 2])
def test_ranks_split_the_batches_and_synchronize_the_weights(color_dataset_root, tmp_path, members):
    flags = [*CLASSIFIER_FLAGS, "--scorer.epochs=1", f"--scorer.members={members}"]
    command = make_train_command(
        color_dataset_root, tmp_path / "run", *BASE_FLAGS, *flags, "--trainer.max_steps=1"
    )
    setup = partial(record_classifier_batches, tmp_path)
    assert launch_ranks(command, world_size=2, setup=setup) == [0, 0]
    first, second = (json.loads((tmp_path / f"rows{rank}.json").read_text()) for rank in (0, 1))
    assert len(first) == len(second) == 7 * members  # 13 batches and one padding batch per epoch.
    assert sorted(row for rows in first + second for row in rows) == sorted([*range(90)] * members)
    weights = [torch.load(tmp_path / f"weights{rank}.pt", weights_only=True) for rank in (0, 1)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert weights[0][f"members.{members - 1}.scorer.prior"].any()  # It is initialized to zero.


def test_a_classifier_checkpoint_is_not_overwritten(
    interrupted_run, color_dataset_root, run_failing_command
):
    message = run_failing_command("train", "--resume", interrupted_run, "--scorer.lr=0.5")
    assert "--scorer.lr was 0.001, not 0.5" in message
    assert "classifier.ckpt" in message
    assert "a single run" in run_failing_command(
        "train", "--resume", interrupted_run, "--seeds=0,1"
    )
    checkpoint = interrupted_run / "classifier.ckpt"
    checkpoint.write_bytes(checkpoint.read_bytes()[:9000])
    assert "truncated" in run_failing_command("train", "--resume", interrupted_run)


def test_fast_dev_run_trains_the_classifier_and_saves_nothing(
    color_dataset_root, tmp_path, monkeypatch
):
    executed_steps = crash_classifier_at(None, monkeypatch)
    train_in_process(
        color_dataset_root, tmp_path / "run", *CLASSIFIER_FLAGS, "--trainer.fast_dev_run=2"
    )
    assert executed_steps == [0, 1, 2, 3]  # Two batches for each of two members.
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_resuming_the_decoder_stage_does_not_retrain_the_classifier(color_dataset_root, tmp_path):
    flags = [*GROUNDED_FLAGS, "--scorer.epochs=1", "--trainer.max_steps=4", "--save_every_steps=1"]
    flags += ["--model.fusion.patch_scores=true", "--model.fusion.memory=9"]
    reference = train_in_process(color_dataset_root, tmp_path / "reference", *flags)
    train_until_crash(color_dataset_root, tmp_path / "run", 2, *flags)
    main(make_train_command(color_dataset_root, tmp_path / "run", *IN_PROCESS_FLAGS, *flags))
    assert diff_runs(reference, tmp_path / "run") == []


def test_the_decoder_stage_trains_only_the_prefix_and_the_gate(color_dataset_root, tmp_path):
    flags = [*GROUNDED_FLAGS, "--scorer.epochs=1", "--model.fusion.patch_scores=true"]
    states = []
    for steps in (1, 3):
        main(
            make_train_command(
                color_dataset_root, tmp_path / str(steps), *flags, f"--trainer.max_steps={steps}"
            )
        )
        states.append(FusionModel.from_pretrained(tmp_path / str(steps)).fusion.state_dict())
    changed_keys = [key for key in states[0] if not torch.equal(states[0][key], states[1][key])]
    changed_layers = {key.rpartition(".")[0] for key in changed_keys}
    assert changed_layers == {"fused.to_prefix", "scorer.list_gate"}


@pytest.mark.parametrize("member_count", [2, 3])
def test_merged_members_give_the_mean_of_their_scores(color_dataset_root, member_count):
    model = build_tiny_model(kind="grounded").eval()
    inputs = model.preprocessor.collate(
        make_split_batches(read_dataset_split(color_dataset_root).with_images(), 100)[0]
    )
    features = *model.encode(inputs), torch.as_tensor(inputs.photo_of_question)
    initial_scores = model.fusion(*features).answer_scores.scores
    ensemble = ClassifierEnsemble(model, member_count)
    for member in ensemble.members:
        for layer in (member.fused.fc, member.scorer.expected, member.scorer.gates):
            for weight in layer.parameters():
                weight.data += 0.1 * torch.randn_like(weight)
    scores = torch.stack([member(*features).answer_scores.scores for member in ensemble.members])
    ensemble.merge()
    merged_scores = model.fusion(*features).answer_scores.scores
    torch.testing.assert_close(merged_scores, scores.mean(dim=0), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(merged_scores, initial_scores)


def test_merging_untrained_members_restores_the_weights():
    model = build_tiny_model(kind="grounded", fusion={"patch_scores": True})
    for weight in model.fusion.parameters():
        torch.nn.init.normal_(weight)
    expected = copy.deepcopy(model.fusion.state_dict())
    ensemble = ClassifierEnsemble(model, 3)
    assert len(ensemble.members) == 3
    ensemble.merge()
    torch.testing.assert_close(model.fusion.state_dict(), expected)


def test_scorer_epochs_requires_a_fusion_with_a_scorer(
    color_dataset_root, tmp_path, run_failing_command
):
    assert "--scorer.epochs" in run_failing_command(
        *make_train_command(color_dataset_root, tmp_path, "--scorer.epochs=1")
    )


def test_memory_requires_a_frozen_vision_encoder(color_dataset_root, tmp_path, run_failing_command):
    flags = [*get_fusion_flags("grounded"), "--model.fusion.memory=5"]
    assert "--model.vision.frozen" in run_failing_command(
        *make_train_command(color_dataset_root, tmp_path, *flags)
    )


@pytest.mark.slow
@pytest.mark.parametrize("memory_size", [0, 100])
def test_memory_retrieves_the_training_answer_of_each_image(tmp_path, memory_size):
    data_root, run_dir, export = tmp_path / "data", tmp_path / "run", tmp_path / "export"
    rows = [[f"{index}.png", "Whose is it?", f"{index} of them"] for index in range(12)]
    for file_name in ("train.csv", "val.csv"):
        write_csv(data_root, rows, file_name)
    flags = [*GROUNDED_FLAGS, f"--model.fusion.memory={memory_size}", "--trainer.max_steps=1"]
    main(make_train_command(data_root, run_dir, "--data.name=custom", *flags))
    main(["export", str(run_dir), str(export), "--include_training_answers=true"])
    (system,) = run_eval_command(data_root, tmp_path / "out", export, "--data.name=custom")[
        "systems"
    ]
    assert (system["accuracy"] > 90) == bool(memory_size)


@pytest.mark.slow
def test_fine_tuning_can_add_keep_or_resize_the_memory(color_dataset_root, tmp_path):
    source_flags = []
    for index, (requested, expected) in enumerate([(0, 0), (5, 5), (0, 5), (8, 8)]):
        run_dir = tmp_path / str(index)
        flags = [*GROUNDED_FLAGS, "--trainer.max_steps=1", *source_flags]
        main(
            make_train_command(
                color_dataset_root, run_dir, *flags, f"--model.fusion.memory={requested}"
            )
        )
        memory = FusionModel.from_pretrained(run_dir).fusion.memory
        assert (memory.is_filled.sum() if memory else 0) == expected
        source_flags = [f"--init_from={run_dir}"]


def test_a_small_memory_holds_a_sample_and_is_disabled_in_training(color_dataset_root, tmp_path):
    flags = [*GROUNDED_FLAGS, "--trainer.max_steps=1", "--model.fusion.memory=7"]
    main(make_train_command(color_dataset_root, tmp_path, *flags))
    memory = FusionModel.from_pretrained(tmp_path).fusion.memory
    vectors, scores = memory.keys / memory.scale + memory.mean, torch.zeros(7, 20)
    retrieved_scores = memory(vectors, scores)[range(7), memory.places]
    assert retrieved_scores.tolist() == pytest.approx([30] * 7, 0.01)
    assert not memory.train()(vectors, scores).any()
