"""The answer journal, and resuming an interrupted evaluation."""

import re
import shutil

import pytest
from PIL import Image

import fusevqa
from fusevqa.evaluation import evaluator
from fusevqa.evaluation.inference import AnswerColumns, AnswerJournal, record_answers
from fusevqa.models.fusion.model import FusionModel
from fusevqa.models.fusion_system import FusionSystem
from tests.samples import (
    FIRST_IMAGE_PATH,
    VAL_QUESTIONS_FILE,
    edit_json,
    read_predicted_answers,
    run_eval_command,
)

SMALL_BATCHES = "--data.batch_size=4"
ENTRY = AnswerColumns(["caf\u00e9\n", "\ud800"], [1 / 3, None], [False, True])


class SimulatedKill(BaseException):
    pass


def test_journal_merges_writers_and_skips_truncated_line(tmp_path):
    with AnswerJournal(tmp_path, "a") as first, AnswerJournal(tmp_path, "a") as second:
        for journal, key in ((first, "0"), (second, "1"), (first, "2")):
            journal.append(key, ENTRY)
            assert journal.read(key) == ENTRY
    longest_file = max(tmp_path.glob("a/*.jsonl"), key=lambda path: path.stat().st_size)
    longest_file.write_bytes(longest_file.read_bytes()[:-5])
    with AnswerJournal(tmp_path, "a") as journal:
        assert {key: journal.read(key) for key in journal} == {"0": ENTRY, "1": ENTRY}
    with AnswerJournal(tmp_path, "b") as journal:
        assert list(journal) == []


def test_journal_without_fingerprint_leaves_no_file(tmp_path):
    with AnswerJournal(tmp_path / "unfinished", None) as journal:
        journal.append("0", ENTRY)
        assert journal.read("0") == ENTRY
    assert list(tmp_path.iterdir()) == []


def test_entry_is_saved_before_next_output_is_requested(tmp_path):
    def iter_outputs():
        yield from ("a", fusevqa.Answer("b", 0.5, is_truncated=True))
        raise SimulatedKill

    with AnswerJournal(tmp_path, "a") as journal, pytest.raises(SimulatedKill):
        record_answers(journal, [("0", 2), ("1", 1)], iter_outputs(), lambda _: None)
    with AnswerJournal(tmp_path, "a") as journal:
        assert list(journal) == ["0"]
        assert journal.read("0") == (["a", "b"], [None, 0.5], [False, True])


def test_progress_rate_excludes_work_before_first_answers(
    color_dataset_root, tmp_path, monkeypatch, capsys
):
    durations = []
    monkeypatch.setattr("tqdm.std.time", lambda: sum(durations))

    class CachingSystem(fusevqa.System):
        uses_hardware = False

        def __init__(self):
            pass

        def answer(self, batches):
            durations.append(3600)
            for batch in batches:
                durations.append(30 * len(batch.questions))
                yield ["red"] * len(batch.questions)

    data = {"root": color_dataset_root, "batch_size": 4}
    fusevqa.evaluate({"caching": CachingSystem()}, data=data, out=tmp_path)
    pattern = r"caching: .*? (\d+)/30 \[([\d:]+)<(\d+):(\d+), +([\d.]+)s/ questions"
    updates = re.findall(pattern, capsys.readouterr().err)
    assert len(updates) > 2
    for count, _, minutes, seconds, seconds_per_question in updates:
        assert seconds_per_question == "30.00"
        assert 60 * int(minutes) + int(seconds) == pytest.approx(30 * (30 - int(count)), abs=1)
    assert updates[-1][:2] == ("30", "1:15:00")


@pytest.fixture
def batch_sizes(monkeypatch):
    """Records the size of each batch that a model answers. Raises once, at the fourth batch."""
    sizes, pending_errors = [], [SimulatedKill]
    original_method = FusionSystem.answer

    def record_batch_sizes(system, batches):
        for answers in original_method(system, batches):
            if len(sizes) == 3 and pending_errors:
                raise pending_errors.pop()
            sizes.append(len(answers))
            yield answers

    monkeypatch.setattr(FusionSystem, "answer", record_batch_sizes)
    return sizes


@pytest.fixture
def model_directory(trained_run_directory, writable_dataset_root, tmp_path, batch_sizes):
    """A model whose evaluation into out/ was interrupted."""
    directory = shutil.copytree(trained_run_directory / "best", tmp_path / "model")
    with pytest.raises(SimulatedKill):
        run_eval_command(writable_dataset_root, tmp_path / "out", directory, SMALL_BATCHES)
    return directory


@pytest.fixture
def scored_confidences(monkeypatch):
    """Records the confidences of each system that is scored."""
    confidences, score_systems = [], evaluator.score_systems

    def record_confidences(systems, *args, **kwargs):
        confidences.extend(run.confidences for (run,) in systems)
        return score_systems(systems, *args, **kwargs)

    monkeypatch.setattr(evaluator, "score_systems", record_confidences)
    return confidences


def test_confidences_are_used_only_if_every_answer_has_one(
    color_dataset_root, tmp_path, scored_confidences
):
    systems = {
        "all": lambda *_: fusevqa.Answer("no", 0.25),
        "some": lambda _, question: fusevqa.Answer("no", 1) if question == "Red?" else "no",
        "diverged": lambda *_: fusevqa.Answer("no", float("nan")),
        "edited": lambda *_: fusevqa.Answer("No", 0.25).lower(),
    }
    fusevqa.evaluate(systems, data={"root": color_dataset_root}, out=tmp_path, gallery=0)
    assert scored_confidences == [[0.25] * 30, None, None, None]
    with pytest.raises(fusevqa.InputError, match="from 0 to 1"):
        fusevqa.Answer("no", 25)


@pytest.mark.slow
def test_interrupted_evaluation_resumes_from_last_complete_batch(
    model_directory, writable_dataset_root, tmp_path, batch_sizes, scored_confidences
):
    (journal_file,) = tmp_path.glob("out/unfinished/*/*.jsonl")
    journal_file.write_bytes(journal_file.read_bytes()[:-5])
    saved_count = sum(batch_sizes[:2])
    batch_sizes.clear()
    run_eval_command(writable_dataset_root, tmp_path / "out", model_directory, SMALL_BATCHES)
    assert sum(batch_sizes) == 30 - saved_count
    assert not (tmp_path / "out/unfinished").exists()
    run_eval_command(
        writable_dataset_root, tmp_path / "uninterrupted", model_directory, SMALL_BATCHES
    )
    expected_answers = read_predicted_answers(tmp_path / "uninterrupted/raw/model.json")
    assert read_predicted_answers(tmp_path / "out/raw/model.json") == expected_answers
    resumed, uninterrupted = scored_confidences
    assert len(set(resumed)) == 30
    assert resumed == uninterrupted


@pytest.mark.slow
@pytest.mark.parametrize("change", ["weights", "setting", "precision", "question", "image"])
def test_change_invalidates_journal(
    model_directory, writable_dataset_root, tmp_path, batch_sizes, change
):
    flags = ["--trainer.precision=bf16"] if change == "precision" else []
    if change == "weights":
        model = FusionModel.from_pretrained(model_directory)
        model.fusion.fused.fc.bias.data += 0.01
        model.save_pretrained(model_directory)
    if change == "setting":
        manifest_path = model_directory / "fusevqa.json"
        edit_json(manifest_path, lambda file: file["model"].update(max_answer_tokens=2))
    if change == "question":
        edit_json(
            writable_dataset_root / VAL_QUESTIONS_FILE,
            lambda file: file["questions"][0].update(question="Other?"),
        )
    if change == "image":
        Image.new("RGB", (9, 9)).save(writable_dataset_root / FIRST_IMAGE_PATH)
    batch_sizes.clear()
    run_eval_command(
        writable_dataset_root, tmp_path / "out", model_directory, SMALL_BATCHES, *flags
    )
    assert sum(batch_sizes) == 30
