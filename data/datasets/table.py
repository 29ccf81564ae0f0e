"""The base class of benchmarks that are read from arbitrary tables: `custom` and `hub`.

`TableBenchmark.read_questions` has three steps: a `TableSource` finds the split's files,
`_SplitRecords` loads one record per question, and a `ColumnMapper` maps columns to fields.
"""

import os
import posixpath
import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar

from fusevqa.console import log_info
from fusevqa.data.datasets.benchmark import Benchmark, require_unique_ids
from fusevqa.data.images import ImageRef
from fusevqa.data.io import cells, discovery, parquet
from fusevqa.data.io.columns import (
    ColumnMapper,
    find_fallback_id_column,
    find_numbering_columns,
    has_repeats,
)
from fusevqa.data.io.readers import Record, Row, read_table
from fusevqa.data.io.splits import (
    PARQUET_SUFFIX,
    TableFile,
    TableSource,
    normalize_split_name,
    split_words,
)
from fusevqa.data.metrics import normalization, vqa
from fusevqa.data.options import ROW_NUMBER, VAL_SPLIT_NAMES, DataLocation, EvalDataOptions
from fusevqa.errors import InputError, MissingImagesError, format_truncated_list

_VALIDATION_WORDS = {"val", "eval", "evaluation", "dev", "development", "holdout", "held"}
_EVAL_SPLIT_WORD = re.compile(r"(?<![^\W_])(?:val(?:id(?:ate|ation)?)?|dev|test)(?![a-z])")
_TRAILING_PERIOD = re.compile(r"(?<=\w)\.\Z")


@dataclass
class _SplitImages:
    """The images that one split's table refers to."""

    table_file: TableFile
    base_directory: Path
    column: str
    ids: list[str]
    image_by_id: dict[str, ImageRef]
    """The embedded images and, once `is_resolved`, the image files that were found."""
    is_resolved: bool = False


class TableBenchmark(Benchmark):
    splits = ()
    is_public = False
    paths_relative_to_root: ClassVar[bool] = False
    """If False, image paths are relative to the table's directory."""
    rule: str | None = (
        "Answers and references are compared whatever their letter case, spacing, Unicode form, "
        "final punctuation and way of writing a number."
    )

    def __init__(self, location: DataLocation) -> None:
        super().__init__(location)
        self.mapper = ColumnMapper(location.columns)
        self.has_multiline_references = False
        self.first_record: Record = {}
        self.column_keys: list[str] = []
        self._images_by_split: dict[str, _SplitImages] = {}

    @property
    @abstractmethod
    def tables(self) -> TableSource: ...

    @property
    def source(self) -> str | None:
        return "/".join(filter(None, [super().source, self.location.subset])) or None

    def resolve_split_name(self, name: str | None) -> str:
        """Default to val, then test, then testdev, then the only split unless that is train."""
        if name or self.root.is_file() or self.tables.find_files(self.default_split):
            return name or self.default_split
        names = self.tables.list_splits()
        if not any(map(_may_be_validation, names)):
            names = list(filter(self.tables.find_files, ("test", "testdev")))[:1] or names
        if len(names) != 1 or normalize_split_name(names[0]) == "train":
            raise self.tables.build_missing_split_error(self.default_split)
        log_info(f"There is no val, so {names[0]} is scored. To change it, set {self.split_flag}.")
        return names[0]

    def read_questions(self, split: str) -> dict[str, list[Any]]:
        files = self._find_split_files(split)
        self.source_files = [self.root] if self.root.is_file() else self.tables.fetch_files(files)
        table = _SplitRecords(self.source_files, self.mapper, files[0].image_prefix)
        mapping = self._map_columns(table)
        columns = _parse_columns(table, mapping)
        # Training uses ids only in the digest that validates a resume, so they stay verbatim.
        ids = columns["question_id"]
        ids = ids if self.for_training else cells.normalize_integer_ids(ids)
        columns["question_id"] = require_unique_ids(ids, table.first_path)

        self.id_column = next(iter(mapping["question_id"]), ROW_NUMBER)
        if not self.for_training:
            mapped_keys = {key for keys in mapping.values() for key in keys}
            unmapped_keys = [key for key in table.records[0] if key not in mapped_keys]
            self.candidate_ids = find_numbering_columns(table.records, unmapped_keys)
            self.candidate_ids[ROW_NUMBER] = [str(number) for number in range(1, len(ids) + 1)]
            self.candidate_ids[self.id_column] = ids
        self.has_multiline_references = any(
            "\n" in text for references in columns["references"] for text in references
        )
        self.first_record, self.column_keys = table.records[0], table.keys
        image_ids = list(dict.fromkeys(columns["photo_id"]))
        self._images_by_split[split] = _SplitImages(
            files[0], table.base_directory, table.image_key, image_ids, table.embedded_images
        )
        return columns

    def find_photos(self, split: str, photo_ids: Sequence[str]) -> list[ImageRef]:
        if split not in self._images_by_split:  # In train+val, another instance read this split.
            self.read_questions(split)
        images = self._images_by_split[split]
        if not images.is_resolved:
            images.image_by_id |= self._resolve_images(images, split)
            images.is_resolved = True
        missing_mask = [image_id not in images.image_by_id for image_id in photo_ids]
        if missing := list(compress(photo_ids, missing_mask)):
            raise MissingImagesError(
                f"{len(missing):,} of {len(photo_ids):,} images are missing from "
                f"{self.location.photos or images.base_directory}: "
                f"{format_truncated_list(missing)}. {discovery.get_missing_image_hint(missing[0])}",
                missing_mask,
            )
        return [images.image_by_id[image_id] for image_id in photo_ids]

    def clean_up(self, raw: str) -> str:
        """Affects only how an answer is displayed: `score` gives `raw` the same score."""
        text = raw.strip() if self.has_multiline_references else raw.strip().partition("\n")[0]
        return _TRAILING_PERIOD.sub("", text.strip())

    def score(self, answer: str, references: Sequence[str], lenient: bool = False) -> float:
        exact_match = self.is_exact_match(references)
        return normalization.compute_custom_accuracy(
            answer, references, self.has_multiline_references, exact_match=exact_match
        )

    def is_exact_match(self, references: Sequence[str]) -> bool:
        return self.location.metric == "exact_match" or super().is_exact_match(references)

    def require_metric(self, references: Iterable[Sequence[str]]) -> None:
        """Annotators' votes repeat within a question, and a list of accepted answers does not."""
        if self.location.metric:
            return
        distinct_mask = [
            not has_repeats(answers) for answers in references if not self.is_exact_match(answers)
        ]
        if any(distinct_mask) and 2 * sum(distinct_mask) >= len(distinct_mask):
            raise InputError(
                f"In {self.source_files[0]}, {sum(distinct_mask):,} questions have "
                f"{vqa.MIN_REFERENCES} or more references that all differ. If each is an "
                "accepted answer, set --data.metric exact_match. If they are annotators' votes, "
                "set --data.metric vqa."
            )

    def canonicalize_answer(self, answer: str) -> str:
        return normalization.canonicalize_text(answer)

    def normalize_for_wups(self, text: str) -> str:
        return normalization.normalize_for_voting(text)

    def _find_split_files(self, split: str) -> list[TableFile]:
        if self.root.is_file():
            return [TableFile(self.root, split, self.root.parent)]
        if not (files := self.tables.find_files(split) or self._find_matching_train_files(split)):
            raise self.tables.build_missing_split_error(split)
        if files[0].split not in (split.lower(), *VAL_SPLIT_NAMES):
            log_info(f"Split {split} is read from {files[0].split}.")
        return files

    def _find_matching_train_files(self, split: str) -> list[TableFile]:
        """When `--data.split` is vqa_val, `train` also means vqa_train."""
        eval_split = self.location.split if isinstance(self.location, EvalDataOptions) else None
        name, match_count = _EVAL_SPLIT_WORD.subn("train", (eval_split or "").lower())
        return self.tables.find_files(name) if split == "train" and match_count else []

    def _map_columns(self, table: "_SplitRecords") -> dict[str, list[str]]:
        keys, records, path = table.keys, table.records, table.first_path
        mapping = self.mapper.map_columns(keys, path)
        self.mapper.reject_multiple_choice(keys, records, path)
        mapping["answers"] = self.mapper.find_reference_columns(keys, records, path)
        # Training needs no ids, and inferring them would change the order of its batches.
        if not (mapping["question_id"] or self.location.columns.question_id or self.for_training):
            id_key = find_fallback_id_column(keys, records)
            mapping["question_id"] = [id_key] if id_key else []
        return mapping

    def _resolve_images(self, images: _SplitImages, split: str) -> dict[str, ImageRef]:
        """Resolve the entire split at once, so that the result does not depend on a sample."""
        paths = [image_id for image_id in images.ids if image_id not in images.image_by_id]
        if self.location.photos:
            return discovery.resolve_in_image_root(paths, self.image_root, split)
        search_root = self.root if self.root.is_dir() else images.base_directory
        base_directory = search_root if self.paths_relative_to_root else images.base_directory
        resolved = discovery.resolve_image_paths(paths, base_directory, search_root, split)
        is_parquet = images.table_file.path.suffix.lower() == PARQUET_SUFFIX
        may_have_image_subset = is_parquet and paths and not resolved
        if may_have_image_subset and (files := self.tables.find_image_files(images.table_file)):
            return parquet.extract_images_by_id(self.tables.fetch_files(files), images.column)
        return resolved


class _SplitRecords:
    """The records of a split's files, one per question.

    `record[image_key]` is a path relative to `base_directory`, an image id, or a key of
    `embedded_images`. Rows whose image path does not start with `image_prefix` are skipped.
    """

    def __init__(self, paths: Sequence[Path], mapper: ColumnMapper, image_prefix: str) -> None:
        self.mapper, self.image_prefix, self.first_path = mapper, image_prefix, paths[0]
        self.base_directory = Path(os.path.commonpath([path.parent for path in paths]))
        self.keys: list[str] = []
        self.image_key = ""
        self.records: list[Record] = []
        self.locations: list[cells.RowLocation] = []
        self.embedded_images: dict[str, ImageRef] = {}
        for path in paths:
            is_parquet = path.suffix.lower() == PARQUET_SUFFIX
            keys, rows = self._read_parquet(path) if is_parquet else self._read_text_table(path)
            if rows:
                self._add_rows(path, keys, rows)
        if not self.records:
            qualifier = f" about images in {image_prefix}" if image_prefix else ""
            raise InputError(f"{self.first_path} contains no questions{qualifier}. Add some.")

    def _read_text_table(self, path: Path) -> tuple[list[str], list[Row]]:
        rows = read_table(path, self.mapper.score_header)
        if rows:
            self.mapper.reject_nested_questions(rows[0][1], path)
        return list(dict.fromkeys(key for _, record in rows for key in record if key)), rows

    def _read_parquet(self, path: Path) -> tuple[list[str], list[Row]]:
        """Read one shard. Shards may differ in their columns and class labels."""
        names = parquet.read_column_names(path)
        self.mapper.reject_nested_questions(parquet.read_field_tree(path), path)
        image_key = self._find_image_key(list(names), path)
        selected = {key: names[key] for key in self.mapper.select_columns_to_read(names)}
        images: list[ImageRef | str] = []
        if parquet.has_embedded_images(path, names[image_key]):
            allow_missing = bool(self.mapper.find_conversation_column(names))
            images = parquet.extract_images([path], selected.pop(image_key), allow_missing)
        records = [
            {key: row[name] for key, name in selected.items()}
            for row in parquet.iter_decoded_rows(path, list(selected.values()))
        ]
        for record, image in zip(records, images, strict=bool(images)):
            if isinstance(image, ImageRef):
                self.embedded_images[image.member] = image
            record[image_key] = image.member if isinstance(image, ImageRef) else image
        return list(names), list(enumerate(records, 1))

    def _find_image_key(self, keys: Sequence[str], path: Path) -> str:
        return self.mapper.map_columns(self.mapper.add_conversation_keys(keys), path)["image"][0]

    def _add_rows(self, path: Path, keys: list[str], rows: list[Row]) -> None:
        self.keys = list(dict.fromkeys([*self.keys, *self.mapper.add_conversation_keys(keys)]))
        image_key = self._find_image_key(keys, path)
        self.image_key = self.image_key or image_key
        turns_key = self.mapper.find_conversation_column(keys)
        subdirectory = "/".join(path.parent.parts[len(self.base_directory.parts) :])
        text_only_count = 0
        for number, record in rows:
            with cells.wrap_cell_errors(location := cells.RowLocation(path, number)):
                image = cells.parse_image_path(record.pop(image_key, None))
                if turns_key and not image and not cells.has_image_token(record.get(turns_key)):
                    text_only_count += 1
                elif not image or image.lower().startswith(self.image_prefix):
                    if image and image not in self.embedded_images:
                        image = posixpath.join(subdirectory, image)
                    record[self.image_key] = image
                    records = self._expand_turns(record, turns_key) if turns_key else [record]
                    self.records += records
                    self.locations += [location] * len(records)
        if text_only_count:
            log_info(
                f"Skipping {text_only_count:,} of the {len(rows):,} conversations in {path}, which "
                "have no image."
            )

    def _expand_turns(self, record: Record, turns_key: str) -> list[Record]:
        """Return one record per question. If there are several, the id 7 becomes 7-1, 7-2..."""
        pairs = cells.parse_conversation(record.pop(turns_key, None))
        id_keys = self.mapper.id_keys & record.keys() - {self.image_key}
        ids = {key: cells.parse_text(record[key]).removesuffix(".0") for key in id_keys}
        records = []
        for turn_number, (question, answer) in enumerate(pairs, 1):
            suffix = f"-{turn_number}" if len(pairs) > 1 else ""
            fields: Record = {key: value + suffix for key, value in ids.items() if value}
            fields["question"] = question
            if answer:  # Otherwise, the record's own `answer` column applies, if it has one.
                fields["answer"] = [answer]  # In a list, an answer that is JSON is not parsed.
            records.append(record | fields)
        return records


def _parse_columns(table: _SplitRecords, mapping: dict[str, list[str]]) -> dict[str, list[Any]]:
    """Parse the mapped cells into the columns of `QUESTION_SCHEMA`."""
    questions = []
    for index, record in enumerate(table.records):
        with cells.wrap_cell_errors(table.locations[index]):
            questions.append(_parse_question(record, mapping, row_number=index + 1))
    columns = {name: [question[name] for question in questions] for name in questions[0]}
    columns["photo_id"] = cells.normalize_integer_ids(columns["photo_id"])
    if any(columns["references"]) and not all(columns["references"]):
        unanswered = list(compress(table.locations, (not refs for refs in columns["references"])))
        path, unit = unanswered[0].path, unanswered[0].unit.lower()
        numbers = dict.fromkeys(row.number for row in unanswered if row.path == path)
        raise InputError(
            f"{path} has answers, but none in {unit} {format_truncated_list(numbers)}. Fill those "
            "in, or move them to a separate split, such as test."
        )
    return columns


def _parse_question(record: Record, mapping: dict[str, list[str]], row_number: int) -> Record:
    def get_cell(field: str) -> Any:
        return record.get(mapping[field][0]) if mapping[field] else None

    def require_text(field: str) -> str:
        if not (text := cells.parse_text(get_cell(field), is_path=field == "image")):
            raise ValueError(f"has no {field}. Fill it in, or delete the row")
        return text

    question = require_text("question")
    references = [
        text for key in mapping["answers"] for text in cells.parse_answers(record.get(key), key)
    ]
    answer_type = cells.parse_label(get_cell("answer_type"))
    question_type = cells.parse_label(get_cell("question_type"))
    return {
        "question_id": require_text("question_id") if mapping["question_id"] else str(row_number),
        "photo_id": require_text("image"),
        "question": question,
        "references": references,
        "answer_type": answer_type or vqa.infer_answer_type(references),
        "question_type": question_type or vqa.infer_question_type(question),
    }


def _may_be_validation(split: str) -> bool:
    words = set(map(normalize_split_name, split_words(split)))
    return bool(words & _VALIDATION_WORDS) and words.isdisjoint(("train", "test"))
