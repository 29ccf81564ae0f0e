"""`--data.name custom`: the user's images, with a CSV, JSON or Parquet table for each split."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path

from fusevqa.console import log_info
from fusevqa.data.datasets.table import TableBenchmark
from fusevqa.data.io import parquet
from fusevqa.data.io.columns import ColumnMapper, iter_nested_keys
from fusevqa.data.io.readers import TABLE_SUFFIXES, is_predict_output, is_question_table, read_table
from fusevqa.data.io.splits import (
    METADATA_STEM,
    PARQUET_SUFFIX,
    STANDARD_SPLITS,
    LocalTableSource,
    TableFile,
    is_split_alias,
    is_standard_split,
    normalize_split_name,
    split_words,
)
from fusevqa.errors import InputError
from fusevqa.files import MAX_SEARCH_DEPTH, list_entries

_SECONDARY_SUFFIXES = (".json", PARQUET_SUFFIX)  # TABLE_SUFFIXES take precedence over these.
_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
_MAX_FILES_INSPECTED = 50  # A directory may have one JSON file per image.


class CustomBenchmark(TableBenchmark):
    name = "custom"

    @cached_property
    def tables(self) -> "_CustomTableSource":
        return _CustomTableSource(self.root, self.location.subset, self.split_flag, self.mapper)

    def _find_split_files(self, split: str) -> list[TableFile]:
        files = super()._find_split_files(split)
        path = files[0].path
        for ignored_path in map(path.with_suffix, _SECONDARY_SUFFIXES):
            if ignored_path.suffix != path.suffix.lower() and ignored_path.is_file():
                log_info(f"Reading {path}, and not {ignored_path.name} in the same directory.")
        return files


class _CustomTableSource(LocalTableSource):
    """Adds text formats and `datasets` ImageFolder layouts, and ignores fusevqa's own outputs."""

    suffixes = (*TABLE_SUFFIXES, *_SECONDARY_SUFFIXES)
    empty_hint = (
        f"There is no table of questions within {MAX_SEARCH_DEPTH} directory levels of it. Check "
        "--data.root, or save one there as CSV with a header row, JSON or Parquet."
    )

    def __init__(
        self, root: Path, subset: str | None, split_flag: str | None, mapper: ColumnMapper
    ) -> None:
        super().__init__(root, subset, split_flag)
        self.mapper = mapper

    def iter_levels(self) -> Iterator[list[Path]]:
        for paths in super().iter_levels():
            yield [path for path in paths if not self._is_output(path)]

    def find_files(self, split: str) -> list[TableFile]:
        if not (files := super().find_files(split)):
            self._reject_workbook(split)
            return self._find_shared_metadata(split)
        first_file = files[0]
        if first_file.path.stem.lower() != METADATA_STEM or not is_standard_split(first_file.split):
            return files
        # As in `datasets`, each subdirectory of the split may have its own metadata file.
        split_directory = first_file.subset / first_file.path.parts[len(first_file.subset.parts)]
        paths = sorted(split_directory.rglob(first_file.path.name))
        return [first_file._replace(path=path) for path in paths] or files

    def list_splits(self) -> list[str]:
        """A file with a nonstandard name counts as a split only if it has question columns."""
        for paths in self.iter_levels():
            files = self.select_subset(paths)
            names = {file.split for file in files if is_standard_split(file.split)}
            others = [file for file in files if file.split not in names][:_MAX_FILES_INSPECTED]
            names |= {file.split for file in others if self._has_columns(file.path)}
            if not names:
                names = {file.split for file in others if self._has_columns(file.path, nested=True)}
            if names == {METADATA_STEM}:
                return self._list_split_directories() or [METADATA_STEM]
            if names:
                return sorted(names)
        return []

    def find_question_tables(self) -> list[str]:
        """Return the file names of the shallowest tables that are named after a split."""
        for paths in self.iter_levels():
            names = []
            for file in self.select_subset(paths):
                # The names of a benchmark's JSON files also contain a split, among other words.
                words = [] if file.path.suffix == ".json" else split_words(file.split)
                if any(map(_is_table_name, [file.split, *words])):
                    names.append(file.path.name)
            if names:
                return names
        return []

    def contains_questions(self, path: Path) -> bool:
        """JSON needs a split's name, since a predictions file may also have question columns."""
        suffix = path.suffix.lower()
        if suffix in TABLE_SUFFIXES:
            return not self._is_output(path) and self._has_columns(path)
        is_table = suffix in (*_SECONDARY_SUFFIXES, *_WORKBOOK_SUFFIXES)
        return is_table and is_standard_split(self.parse_path(path).split)

    def _is_output(self, path: Path) -> bool:
        """An output that the user corrected and saved under a split's name is input data."""
        if _is_table_name(self.parse_path(path).split):
            return False
        return is_question_table(path) or is_predict_output(path)

    def _has_columns(self, path: Path, *, nested: bool = False) -> bool:
        """Return whether `path` has two of the image, question and answers columns."""
        try:
            if path.suffix.lower() == PARQUET_SUFFIX:
                return self.mapper.score_header(parquet.read_column_names(path)) > 1
            rows = read_table(path, self.mapper.score_header)
        except InputError:  # List an unreadable file if its name suggests that it is a split.
            return any(name in path.stem.lower() for name in STANDARD_SPLITS)
        keys = {key for _, record in rows for key in record}
        if rows and nested:
            keys.update(iter_nested_keys(rows[0][1]))
        return self.mapper.score_header(keys) > 1

    def _reject_workbook(self, split: str) -> None:
        for path in chain.from_iterable(self.iter_files_by_depth(_WORKBOOK_SUFFIXES)):
            if is_split_alias(path.stem, split):
                raise InputError(
                    f"Cannot read the workbook {path}. Save the table as CSV in UTF-8."
                )

    def _find_shared_metadata(self, split: str) -> list[TableFile]:
        """One metadata file covers all split directories, or is `train` if there are none."""
        metadata_files = super().find_files(METADATA_STEM)
        if metadata_files and (directory_names := self._list_split_directories()):
            return [
                metadata_files[0]._replace(split=name, image_prefix=f"{name}/")
                for name in directory_names
                if is_split_alias(name, split)
            ]
        names = self.list_splits() if split == "train" else []
        if len(names) != 1 or is_standard_split(names[0]):
            return []
        files = super().find_files(names[0])
        return [file for file in files if file.path.stem.lower() == METADATA_STEM]

    def _list_split_directories(self) -> list[str]:
        entries = (entry for entry in list_entries(self.root) if is_standard_split(entry.name))
        return sorted({entry.name.lower() for entry in entries if entry.is_dir()})


def _is_table_name(name: str) -> bool:
    return normalize_split_name(name) in (*STANDARD_SPLITS, METADATA_STEM)
