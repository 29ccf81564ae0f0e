"""The output directory of an evaluation, and the files in it."""

import codecs
import csv
import filecmp
import json
import re
import shutil
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache, partial
from itertools import product, repeat
from pathlib import Path

import numpy as np

from fusevqa.console import log_info
from fusevqa.data.io.readers import IS_COUNTED_COLUMN, QUESTION_TABLE_FILE, is_question_table
from fusevqa.data.records import Split
from fusevqa.devices import distributed
from fusevqa.errors import InputError
from fusevqa.escaping import escape_csv_cell
from fusevqa.evaluation.accuracy import FloatArray
from fusevqa.evaluation.inference import RunAnswers
from fusevqa.evaluation.predictions.formats import (
    format_predictions,
    format_submission,
    is_fusevqa_predictions,
)
from fusevqa.evaluation.predictions.question_ids import QuestionLabels
from fusevqa.evaluation.report.page import render_report
from fusevqa.evaluation.report.summaries import render_latex, render_markdown
from fusevqa.evaluation.scoring import ScoredEvaluation
from fusevqa.files import copy_atomically, ensure_writable_directory, open_atomic
from fusevqa.paths import get_public_image_id

REPORT_FILE = "report.html"
_RESULTS_FILE = "results.json"
_MARKDOWN_FILE = "summary.md"
_LATEX_FILE = "summary.tex"
_ANSWER_DIRECTORIES = ("predictions", "raw", "submission")
# A multi-seed system has a directory of seed files in place of each file.
_ANSWER_FILE_PATTERNS = (
    *(f"{name}/{stem}.json" for name in _ANSWER_DIRECTORIES for stem in ("*", "*/seed*")),
    "corrupted/*/*.json",
    "corrupted/*/seed*/*.json",
)
_OUT_HINT = "Set --out to another directory."
_MAX_STEM_BYTES = 200  # Most file systems allow 255 bytes, and temporary files add a suffix.
_CSV_DECIMALS = 6

# A column of questions.csv. Columns are iterators, so the full table is never in memory.
_Column = Iterable[str | float | bool | None]


def assign_file_stems(names: Iterable[str]) -> dict[str, str]:
    """Map arbitrary system names to safe file stems that are unique even when case is ignored."""
    stems = {}
    used_names: set[str] = set()
    for name in names:
        sanitized = re.sub(r"[^\w.+=-]+", "_", unicodedata.normalize("NFC", name))
        truncated = sanitized.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
        stem = base_stem = truncated.strip(".") or "system"
        copy_number = 1
        # A stem names a JSON file or, for a multi-seed system, a directory next to such files.
        while used_names & (entry_names := {stem.casefold(), f"{stem.casefold()}.json"}):
            copy_number += 1
            stem = f"{base_stem}-{copy_number}"
        used_names |= entry_names
        stems[name] = stem
    return stems


class OutputDirectory:
    """Holds one evaluation. A previous one is never deleted, but archived under earlier/N/."""

    def __init__(self, path: Path, stems: Sequence[str], input_files: Mapping[str, Path]) -> None:
        """`stems` name each run's files. `input_files` maps stems to the predictions files being
        scored, which are never modified even if they are inside `path`."""
        self.path = ensure_writable_directory(path, _OUT_HINT)
        self._input_paths = {file.resolve() for file in input_files.values()}
        self._archive_directory: Path | None = None
        self._is_cleared = False
        self._check_conflicts(stems, input_files)

    def write_answers(
        self, stem: str, answers: RunAnswers, labels: QuestionLabels, server_ids: Sequence[str]
    ) -> None:
        texts_by_file = {
            f"raw/{stem}.json": answers.raw_texts,
            f"predictions/{stem}.json": answers.texts,
        }
        for condition, texts in answers.corrupted_texts.items():
            texts_by_file[f"corrupted/{stem}/{condition}.json"] = texts
        for name, texts in texts_by_file.items():
            if texts:
                self._write_bytes(name, format_predictions(labels, texts))
        if server_ids:
            submission = format_submission(server_ids, labels, answers.texts)
            self._write_bytes(f"submission/{stem}.json", submission)

    def write_results(self, scored: ScoredEvaluation, max_gallery_images: int) -> None:
        """Write results.json, the summaries and the report."""
        self._write_text(_RESULTS_FILE, json.dumps(asdict(scored.results), indent=2) + "\n")
        self._write_text(_MARKDOWN_FILE, render_markdown(scored.results))
        self._write_text(_LATEX_FILE, render_latex(scored.results))
        self._write_text(REPORT_FILE, render_report(scored, max_gallery_images))

    def write_question_table(
        self, split: Split, systems: Sequence[Sequence[RunAnswers]], scored: ScoredEvaluation | None
    ) -> None:
        """Write questions.csv. The score columns are empty if `scored` is None."""
        columns = _build_question_columns(split)
        columns[IS_COUNTED_COLUMN] = scored.is_counted.tolist() if scored else repeat(False)
        for index, runs in enumerate(systems):
            columns |= _iter_system_columns(runs, scored.all_scores[index] if scored else None)
        with open_atomic(self.path / QUESTION_TABLE_FILE) as file:
            # Excel needs the byte-order mark to detect UTF-8.
            text_file = codecs.getwriter("utf-8-sig")(file, "replace")
            writer = csv.writer(text_file, quoting=csv.QUOTE_STRINGS)
            writer.writerow(map(escape_csv_cell, columns))
            writer.writerows(zip(*columns.values(), strict=False))

    def finalize(self) -> None:
        """Delete the archived evaluation if it equals the new one, so that reruns add no copies."""
        if not (archive := self._archive_directory):
            return
        names = [path.relative_to(archive) for path in archive.rglob("*") if path.is_file()]
        equal_names, _, _ = filecmp.cmpfiles(archive, self.path, names, shallow=False)
        if len(equal_names) == len(names):
            shutil.rmtree(archive)
            _remove_if_empty(archive.parent)
        else:
            log_info(f"Moved the previous evaluation in {self.path} to {archive}")

    def _check_conflicts(self, stems: Sequence[str], input_files: Mapping[str, Path]) -> None:
        """Raise `InputError` if an output would overwrite an input or the user's data."""
        table = self.path / QUESTION_TABLE_FILE
        result_paths = {table.resolve(), (self.path / _RESULTS_FILE).resolve()}
        if conflicts := self._input_paths & result_paths:
            raise InputError(f"The results would replace the input {min(conflicts)}. {_OUT_HINT}")
        # The user's dataset may be called questions.csv too, and must not be archived.
        if table.is_file() and not is_question_table(table):
            raise InputError(f"The results would replace your own {table}. {_OUT_HINT}")
        for stem, directory in product(stems, _ANSWER_DIRECTORIES):
            target = (self.path / directory / f"{stem}.json").resolve()
            # A predictions file has no raw output, and is not rewritten onto itself.
            is_skipped = stem in input_files and (
                directory == "raw" or input_files[stem].resolve() == target
            )
            if target in self._input_paths and not is_skipped:
                raise InputError(f"{stem}'s answers would replace the input {target}. {_OUT_HINT}")

    def _write_text(self, name: str, text: str) -> None:
        self._write_bytes(name, text.encode(errors="replace"))  # Paths may contain lone surrogates.

    def _write_bytes(self, name: str, content: bytes) -> None:
        if distributed.get_rank() > 0:
            return
        if not self._is_cleared:
            self._archive_previous_evaluation()
        path = self.path / name
        if path.resolve() in self._input_paths:
            return
        ensure_writable_directory(path.parent, _OUT_HINT)
        self._archive_file(path)  # Another program may have written a file with this name.
        with open_atomic(path) as file:
            file.write(content)

    def _archive_previous_evaluation(self) -> None:
        """Move the scores before the answers, so that old scores never accompany new answers."""
        self._is_cleared = True
        for name in (_RESULTS_FILE, _MARKDOWN_FILE, _LATEX_FILE, REPORT_FILE, QUESTION_TABLE_FILE):
            self._archive_file(self.path / name)
        paths = [path for pattern in _ANSWER_FILE_PATTERNS for path in self.path.glob(pattern)]
        for path in paths:
            if path.is_file() and is_fusevqa_predictions(path):
                self._archive_file(path)
                for directory in path.relative_to(self.path).parents[:-1]:
                    _remove_if_empty(self.path / directory)

    def _archive_file(self, path: Path) -> None:
        if not path.exists():
            return
        if self._archive_directory is None:
            names = [directory.name for directory in self.path.glob("earlier/*")]
            last_number = max((int(name) for name in names if name.isdecimal()), default=0)
            self._archive_directory = self.path / "earlier" / str(last_number + 1)
        destination = self._archive_directory / path.relative_to(self.path)
        destination.parent.mkdir(parents=True, exist_ok=True)
        if path.resolve() in self._input_paths:
            copy_atomically(path, destination)
        else:
            shutil.move(path, destination)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def _build_question_columns(split: Split) -> dict[str, _Column]:
    format_image_id = cache(lambda image_id: escape_csv_cell(get_public_image_id(image_id)))
    return {
        "question_id": map(escape_csv_cell, split.get_column("question_id")),
        "photo": map(format_image_id, split.get_column("photo_id")),
        "question": map(escape_csv_cell, split.get_column("question")),
        "references": map(partial(json.dumps, ensure_ascii=False), split.get_column("references")),
        "answer_type": map(escape_csv_cell, split.get_column("answer_type")),
        "question_type": map(escape_csv_cell, split.get_column("question_type")),
    }


def _iter_system_columns(
    runs: Sequence[RunAnswers], scores: FloatArray | None
) -> Iterator[tuple[str, _Column]]:
    """Yield `(header, column)` pairs. `scores` is [runs, questions].

    A multi-seed system gets its majority answer and mean values first, then each seed's columns.
    """
    name = runs[0].name
    confidences = None
    if all(run.confidences is not None for run in runs):
        confidences = np.array([run.confidences for run in runs], dtype=np.float64)
    run_slices = {"": slice(None)}
    for index, run in enumerate(runs):
        if run.seed is not None:
            run_slices[f"_seed{run.seed}"] = slice(index, index + 1)
    for suffix, run_slice in run_slices.items():
        yield f"{name}_answer{suffix}", _iter_majority_answers(runs[run_slice])
        yield f"{name}_score{suffix}", _average_runs(scores, run_slice)
        yield f"{name}_confidence{suffix}", _average_runs(confidences, run_slice)


def _iter_majority_answers(runs: Sequence[RunAnswers]) -> _Column:
    """Ties go to the lowest seed."""
    if len(runs) == 1:
        return map(escape_csv_cell, runs[0].texts)
    texts_by_question = zip(*(run.texts for run in runs), strict=True)
    return (escape_csv_cell(Counter(texts).most_common(1)[0][0]) for texts in texts_by_question)


def _average_runs(values: FloatArray | None, run_slice: slice) -> _Column:
    if values is None:
        return repeat(None)
    return map(float, values[run_slice].mean(axis=0).round(_CSV_DECIMALS))
