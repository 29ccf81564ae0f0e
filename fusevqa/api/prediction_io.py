"""The input (an image directory or a table) and the output (a CSV file) of `fusevqa predict`."""

import csv
import filecmp
import io
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from fusevqa.console import log_info
from fusevqa.data.images import ImageRef
from fusevqa.data.io.cells import (
    RowLocation,
    normalize_integer_ids,
    parse_choices,
    parse_image_path,
    parse_text,
    wrap_cell_errors,
)
from fusevqa.data.io.columns import ColumnMapper
from fusevqa.data.io.discovery import (
    IMAGE_FILE_NAME,
    get_missing_image_hint,
    resolve_image_paths,
    resolve_in_image_root,
)
from fusevqa.data.io.readers import (
    PREDICT_OUTPUT_COLUMNS,
    TABLE_SUFFIXES,
    is_predict_output,
    read_table,
)
from fusevqa.data.options import DataLocation
from fusevqa.errors import InputError, format_truncated_list
from fusevqa.escaping import escape_csv_cell
from fusevqa.evaluation.inference import AnswerColumns
from fusevqa.files import copy_atomically, list_files, open_atomic
from fusevqa.paths import expand_user_path

# Pillow reads at most a thumbnail of these formats. Such files get an error row in the output.
UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".heic", ".heif", ".jxl", ".dcm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf"),
)


class Question(NamedTuple):
    text: str
    choices: tuple[str, ...] = ()


Row = tuple[str, Question]
"""An output row's image name (a table's cell or a relative path) and its question."""


def read_prediction_input(
    path: Path, questions: Sequence[str], choices: tuple[str, ...], location: DataLocation
) -> tuple[list[Row], dict[str, ImageRef]]:
    """Read a table, an image directory or one image. Return the rows, and the images that exist.

    `questions` apply to every image. `choices` is the default for rows without their own.
    """
    if path.is_file() and path.suffix.lower() in (*TABLE_SUFFIXES, ".json"):
        rows = _read_rows(path, questions, choices, ColumnMapper(location.columns))
        return rows, _find_table_images(dict.fromkeys(name for name, _ in rows), path, location)
    if path.is_dir():
        directory, names = path, _list_image_names(path)
    elif path.is_file() and _is_image_name(path.name):
        directory, names = path.parent, [path.name]
    else:
        cause = "is not a supported table or image" if path.exists() else "does not exist"
        raise InputError(f"{path} {cause}. Pass an image directory, or a CSV, TSV or JSON table.")
    if not questions:
        raise InputError(f'No question for {path}. Add one, as in --question "Is it raining?".')
    rows = list(itertools.product(names, [Question(text, choices) for text in questions]))
    container = str(directory)
    return rows, {name: ImageRef(container, name) for name in names}


def _is_image_name(file_name: str) -> bool:
    name = file_name.lower()
    return bool(IMAGE_FILE_NAME.fullmatch(name)) or name.endswith(UNSUPPORTED_IMAGE_SUFFIXES)


def _list_image_names(directory: Path) -> list[str]:
    """Return the sorted relative paths of the images at any depth, ignoring hidden files."""

    def raise_input_error(error: OSError) -> None:
        raise InputError(f"Cannot open {error.filename}: {error.strerror}. Check its permissions.")

    names = []
    skipped_suffixes = Counter[str]()
    for path in list_files(directory, on_error=raise_input_error):
        if _is_image_name(path.name):
            names.append(path.relative_to(directory).as_posix())
        else:
            skipped_suffixes[path.suffix.lower() or "no extension"] += 1
    if not names:
        raise InputError(f"{directory} contains no images. Pass a directory of .jpg or .png files.")
    if skipped_suffixes:
        suffixes = format_truncated_list(skipped_suffixes)
        log_info(f"Skipping {skipped_suffixes.total():,} non-image files: {suffixes}.")
    return sorted(names)


def _find_table_images(
    names: Collection[str], path: Path, location: DataLocation
) -> dict[str, ImageRef]:
    if location.photos:
        image_root = expand_user_path(location.photos)
        images = resolve_in_image_root(names, image_root, path.stem)
    else:
        image_root = path.parent
        images = resolve_image_paths(names, image_root, path.parent, path.stem)
    if not images:
        raise InputError(
            f"None of the images in {path} is under {image_root}: {format_truncated_list(names)}. "
            f"{get_missing_image_hint(next(iter(names)))}"
        )
    return images


def _read_rows(
    path: Path, questions: Sequence[str], choices: tuple[str, ...], roles: ColumnMapper
) -> list[Row]:
    if not (rows := read_table(path, roles.score_header)):
        raise InputError(f"{path} has no rows below its header. Add at least one row.")
    keys = list(dict.fromkeys(key for _, cells in rows for key in cells if key))
    if not questions:
        roles.reject_nested_questions(rows[0][1], path)
    columns = roles.map_columns([*keys, "question"] if questions else keys, path)
    (image_key,), (question_key,) = columns["image"], columns["question"]
    if questions and question_key in keys:
        raise InputError(f"{path} already has a question column. Remove it, or --question.")
    names, row_questions = [], []
    for line_number, cells in rows:
        with wrap_cell_errors(RowLocation(path, line_number)):
            name = parse_image_path(cells.get(image_key))
            texts = questions or [parse_text(cells.get(question_key))]
            if not (name and all(texts)):
                missing_column = "question" if name else "photo"
                raise ValueError(f"has no {missing_column}. Fill in the cell, or delete the row")
            row_choices = parse_choices(cells.get("choices")) or choices
        names += [name] * len(texts)
        row_questions += [Question(text, row_choices) for text in texts]
    return list(zip(normalize_integer_ids(names), row_questions, strict=True))


def validate_output_path(output_path: Path, input_path: Path) -> None:
    """Only a previous output may be overwritten, and only if it is not also the input."""
    if output_path.is_dir() or output_path.suffix.lower() != ".csv":
        raise InputError(f"{output_path} is not a CSV file name. Set --out, as in answers.csv.")
    if not _has_content(output_path):
        return
    if output_path.samefile(input_path) or not is_predict_output(output_path):
        raise InputError(f"The answers would overwrite your {output_path}. Set another --out.")


def write_answers_csv(
    output_path: Path,
    rows: Iterable[Row],
    read_answers: Callable[[str], AnswerColumns],
    errors: Mapping[str, str],
) -> int:
    """`read_answers` and `errors` take an image name. Return the number of truncated answers."""
    read_answers = lru_cache(maxsize=1)(read_answers)
    answer_indices = Counter[str]()
    truncated_count = 0
    with _back_up_if_changed(output_path), open_atomic(output_path) as file:
        # Excel needs the byte-order mark to detect UTF-8.
        text_file = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
        writer = csv.writer(text_file)
        writer.writerow(PREDICT_OUTPUT_COLUMNS)
        for name, question in rows:
            answer, confidence = "", None
            if name not in errors:
                answers, index = read_answers(name), answer_indices[name]
                answer, confidence = answers.texts[index], answers.confidences[index]
                truncated_count += answers.is_truncated[index]
                answer_indices[name] += 1
            confidence_text = "" if confidence is None else f"{confidence:.6g}"
            cells = name, question.text, answer, confidence_text, errors.get(name, "")
            writer.writerow(map(escape_csv_cell, cells))
        text_file.detach()
    return truncated_count


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


@contextmanager
def _back_up_if_changed(path: Path) -> Iterator[None]:
    """Keep the previous content of `path` as STEM.earlierN.csv, if the block changes it."""
    if not _has_content(path):
        yield
        return
    candidates = (path.with_stem(f"{path.stem}.earlier{number}") for number in itertools.count(1))
    backup_path = next(candidate for candidate in candidates if not candidate.exists())
    copy_atomically(path, backup_path)
    try:
        yield
    finally:
        if filecmp.cmp(path, backup_path, shallow=False):
            backup_path.unlink()
        else:
            log_info(f"Moved the previous answers in {path} to {backup_path}")
