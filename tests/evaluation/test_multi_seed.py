"""Training with `--seeds`, and evaluating a directory of seeds as one system."""

import json
import shutil
import signal
import statistics

import pandas as pd
import pytest
import torch

from fusevqa.api.systems import find_runs, index_runs_by_seed
from fusevqa.commands import train as train_command_line
from fusevqa.commands.main import main
from fusevqa.training import seeds as training_seeds
from tests.samples import (
    FIRST_IMAGE_PATH,
    load_checkpoint_weights,
    make_train_command,
    read_dataset_split,
    read_predicted_answers,
    run_eval_command,
    write_json,
)

TWO_STEPS = "--trainer.max_steps=2"


@pytest.fixture(scope="module")
def trained_seeds(color_dataset_root, tmp_path_factory):
    """A read-only directory with finished runs for seeds 0 and 7."""
    directory = tmp_path_factory.mktemp("seeds") / "ours"
    main(make_train_command(color_dataset_root, directory, TWO_STEPS, "--seeds=0,7"))
    return directory


@pytest.fixture
def seeds_directory(trained_seeds, tmp_path):
    """A writable copy of `trained_seeds`."""
    return shutil.copytree(trained_seeds, tmp_path / "ours")


def write_seed_predictions(directory, data_root, correct_counts):
    """For each seed, answer the first `correct_counts[seed]` questions correctly."""
    directory.mkdir()
    split = read_dataset_split(data_root)
    rows = list(zip(split.get_column("question_id"), split.get_column("references"), strict=True))
    for seed, correct_count in correct_counts.items():
        answers = {
            question_id: references[0] if index < correct_count else "?"
            for index, (question_id, references) in enumerate(rows)
        }
        write_json(directory / f"seed{seed}.json", answers)
    return directory


def assert_weights_equal(first_run, second_run):
    torch.testing.assert_close(
        load_checkpoint_weights(first_run), load_checkpoint_weights(second_run), atol=0, rtol=0
    )


def mark_unfinished(run_directory):
    path = run_directory / "last.ckpt"
    torch.save(torch.load(path, weights_only=True) | {"global_step": 1}, path)


def test_seed_run_equals_standalone_run(trained_seeds, color_dataset_root, tmp_path):
    main(make_train_command(color_dataset_root, tmp_path, TWO_STEPS, "--seed=7"))
    assert_weights_equal(trained_seeds / "seed7", tmp_path)


def test_resume_trains_only_unfinished_seeds(seeds_directory, trained_seeds, capsys):
    shutil.rmtree(seeds_directory / "seed7")
    main(["train", "--resume", str(seeds_directory)])
    assert capsys.readouterr().err.count("already finished") == 1
    assert_weights_equal(seeds_directory / "seed7", trained_seeds / "seed7")


def test_signal_at_end_of_seed_stops_remaining_seeds(color_dataset_root, tmp_path, monkeypatch):
    started_seeds = []

    def train_until_signal(options, *args, **kwargs):
        started_seeds.append(options.seed)
        return signal.SIGTERM

    monkeypatch.setattr(training_seeds, "train", train_until_signal)
    with pytest.raises(SystemExit) as exit_info:
        main(make_train_command(color_dataset_root, tmp_path, "--seeds=3,4"))
    assert (started_seeds, exit_info.value.code) == ([3], 128 + signal.SIGTERM)


@pytest.mark.parametrize("values", [["4,2"], ["4", "2"], ["4,", "2"], ["4, 2"], ["[4, 2]"]])
def test_seeds_flag_accepts_list_syntaxes(values):
    options = train_command_line.parse_train_options(["--seeds", *values, "--config", "tiny"])
    assert options.seed_list == [4, 2]


@pytest.mark.parametrize("value", ["3", "1,1", "0-2", "0,-1", "a,b", ""])
def test_invalid_seeds_are_rejected(value, run_failing_command):
    assert "--seeds 0,1,2" in run_failing_command("train", "--config=tiny", f"--seeds={value}")


def test_single_and_multi_seed_runs_cannot_share_directory(
    seeds_directory, color_dataset_root, run_failing_command
):
    assert "several seeds" in run_failing_command(
        *make_train_command(color_dataset_root, seeds_directory)
    )
    command = make_train_command(color_dataset_root, seeds_directory / "seed0", "--seeds=0,1")
    assert "a single run" in run_failing_command(*command)


def test_seeds_directory_is_one_system(trained_seeds, color_dataset_root, tmp_path):
    sweep_flags = "--data.corruptions=jpeg", "--data.severities=1"
    systems = f"{trained_seeds},beams=2", f"{trained_seeds / 'seed7'},beams=2"
    multi_seed, standalone = run_eval_command(color_dataset_root, tmp_path, *systems, *sweep_flags)[
        "systems"
    ]
    assert (multi_seed["name"], standalone["name"]) == ("ours+beams=2", "ours/seed7+beams=2")
    assert [score["seed"] for score in multi_seed["seeds"]] == [0, 7]
    assert multi_seed["seeds"][1]["description"] == standalone["description"]
    assert standalone["description"]["model"]["beams"] == 2
    assert multi_seed["answers_timed"] == 2 * 2 * 30  # seeds * (clean + corrupted) * questions
    standalone_answers = read_predicted_answers(tmp_path / "raw/ours_seed7+beams=2.json")
    assert read_predicted_answers(tmp_path / "raw/ours+beams=2/seed7.json") == standalone_answers
    assert (tmp_path / "corrupted/ours+beams=2/seed0/jpeg-1.json").is_file()
    confidences = pd.read_csv(tmp_path / "questions.csv").filter(like="_confidence").to_numpy()
    mean_column, seed0_column, seed7_column, standalone_column = confidences.T
    assert mean_column == pytest.approx((seed0_column + seed7_column) / 2, abs=2e-6)
    assert seed7_column == pytest.approx(standalone_column)
    run_eval_command(color_dataset_root, tmp_path, "prior")
    assert [path.name for path in tmp_path.glob("[!e]*/*")] == ["prior.json"] * 2


def test_scores_are_means_over_seeds(color_dataset_root, tmp_path, capsys):
    directory = write_seed_predictions(
        tmp_path / "ours", color_dataset_root, {0: 30, 2: 15, 10: 18}
    )
    output_directory = tmp_path / "out"
    results = run_eval_command(
        color_dataset_root, output_directory, directory, directory / "seed2.json"
    )
    system, accuracies = results["systems"][0], [100, 50, 60]
    assert [score["accuracy"] for score in system["seeds"]] == accuracies
    assert (system["accuracy"], system["median_seed"]) == (70, 10)
    assert system["seed_deviation"] == pytest.approx(statistics.stdev(accuracies))
    assert "ours 70.00 ± 26.46 3 " in " ".join(capsys.readouterr().out.split())
    assert r"70.00 $\pm$ 26.46" in (output_directory / "summary.tex").read_text()
    (pair,) = results["comparisons"]
    assert pair["interval"][0] < 0 < pair["difference"] == 20
    table = pd.read_csv(output_directory / "questions.csv")
    assert table.filter(like="ours_score").mean().tolist() == pytest.approx([70, *accuracies])
    assert table["ours_answer"].tolist() == table["ours_answer_seed10"].tolist()
    predictions_directory = output_directory / "predictions/ours"
    (rescored,) = run_eval_command(color_dataset_root, output_directory, predictions_directory)[
        "systems"
    ]
    assert (rescored["seeds"], rescored["interval"]) == (system["seeds"], system["interval"])


@pytest.mark.slow
def test_runs_with_different_config_or_data_are_rejected(
    seeds_directory, writable_dataset_root, color_dataset_root, run_failing_command
):
    def get_error_with_extra_run(data_root, *flags):
        extra_run = seeds_directory / "third"
        shutil.rmtree(extra_run, ignore_errors=True)
        main(make_train_command(data_root, extra_run, TWO_STEPS, "--data.num_workers=0", *flags))
        return run_failing_command("eval", seeds_directory, "--data.root", color_dataset_root)

    message = get_error_with_extra_run(color_dataset_root, "--seed=1", "--model.fusion.lr=0.5")
    assert "their seed: --model.fusion.lr is 0.003 and 0.5. " in message
    image_path = max(writable_dataset_root.glob("train2014/*"))
    image_path.write_bytes(image_path.read_bytes() + b"\0")
    assert "--data.root held other" in get_error_with_extra_run(writable_dataset_root, "--seed=1")


def test_duplicate_and_unfinished_runs_are_rejected(
    seeds_directory, color_dataset_root, run_failing_command
):
    command = "eval", seeds_directory, "--data.root", color_dataset_root
    export_directory = shutil.copytree(seeds_directory / "seed7/best", seeds_directory / "exported")
    assert "both have seed 7" in run_failing_command(*command)
    manifest_path = export_directory / "fusevqa.json"
    write_json(manifest_path, json.loads(manifest_path.read_text()) | {"training": None})
    assert "no record of how it was trained" in run_failing_command(*command)
    shutil.rmtree(export_directory)
    mark_unfinished(seeds_directory / "seed7")
    assert "seed7 has not finished" in run_failing_command(*command)
    assert "Pass one, such as" in run_failing_command(
        "ask", seeds_directory, color_dataset_root / FIRST_IMAGE_PATH, "Red?"
    )


def test_missing_seed_is_reported_and_remaining_run_must_be_finished(
    seeds_directory, color_dataset_root, tmp_path, run_failing_command, capsys
):
    shutil.rmtree(seeds_directory / "seed7")
    assert (
        run_eval_command(color_dataset_root, tmp_path / "out", seeds_directory)["systems"][0][
            "seeds"
        ]
        == []
    )
    assert "has no run for seed 7, " in capsys.readouterr().err
    mark_unfinished(seeds_directory / "seed0")
    assert "seed0 has not finished" in run_failing_command(
        "eval", seeds_directory, "--data.root", color_dataset_root
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seeds=3,4", "--model.fusion.lr=0.5"], "--model.fusion.lr is 0.003 and 0.5. "),
        (["--seeds=3,0,7", "--model.fusion.lr=0.5"], "--model.fusion.lr is 0.003 and 0.5. "),
        (["--seeds=3,0", "--trainer.max_steps=3"], "--trainer.max_steps is 2 and 3. "),
    ],
)
def test_new_seed_with_different_config_is_rejected_before_training(
    flags, message, seeds_directory, color_dataset_root, run_failing_command
):
    original_config = (seeds_directory / "config.yaml").read_text()
    assert message in run_failing_command(
        *make_train_command(color_dataset_root, seeds_directory, TWO_STEPS, *flags)
    )
    assert not (seeds_directory / "seed3").exists()
    assert (seeds_directory / "config.yaml").read_text() == original_config


def test_seed_can_be_added_while_extending_training(seeds_directory, color_dataset_root):
    main(
        make_train_command(
            color_dataset_root, seeds_directory, "--trainer.max_steps=3", "--seeds=3,0,7"
        )
    )
    assert list(index_runs_by_seed(find_runs(seeds_directory))) == [0, 3, 7]
