"""Resolve a split name to a dataset's table files, using file and directory names.

`datasets` has its own split keywords, but reads `dev` as validation and `eval` as test. Here such
names are ambiguous, and the user must choose.
"""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress, islice
from pathlib import Path
from typing import ClassVar, NamedTuple

from fusevqa.data.io.readers import TABLE_SUFFIXES
from fusevqa.data.options import VAL_SPLIT_NAMES
from fusevqa.errors import InputError, MissingSplitError, format_truncated_list
from fusevqa.files import iter_search_levels

PARQUET_SUFFIX = ".parquet"
METADATA_STEM = "metadata"  # The name of the table in a `datasets` ImageFolder.
STANDARD_SPLITS = ("train", "val", "dev", "test", "testdev")
_SPLIT_ALIASES = {
    **dict.fromkeys([*VAL_SPLIT_NAMES, "validate"], "val"),
    "training": "train",
    "testing": "test",
}
_YEAR_SUFFIX = r"(?:19|20)\d\d$"
_SHARD_SUFFIX = re.compile(r"[-_]\d+-of-(\d+)(?:-[0-9a-f]+)?$")  # val-00000-of-00002
_PART_SUFFIX = re.compile(rf"(?:^|[-_])(?!{_YEAR_SUFFIX})\d+(?:-[0-9a-f]+)?$")  # val-0, or 0000
_IMAGE_SUBSET = re.compile(r"(.*?)[-_ ]?(?:images?|imgs|photos)")


def normalize_split_name(name: str) -> str:
    """Map val2014 and Validation to val, and test-dev2015 to testdev."""
    return _resolve_alias(re.sub(_YEAR_SUFFIX, "", name))


def is_standard_split(name: str) -> bool:
    return normalize_split_name(name) in STANDARD_SPLITS


def is_split_alias(name: str, split: str) -> bool:
    """Return whether `name` denotes `split`. val2014 denotes val, but not val2017."""
    return _resolve_alias(split) in (_resolve_alias(name), normalize_split_name(name))


def split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _resolve_alias(name: str) -> str:
    compact_name = re.sub("[-_ ]", "", name.lower())
    return _SPLIT_ALIASES.get(compact_name, compact_name)


class TableFile(NamedTuple):
    path: Path
    split: str
    """The split's name as the dataset spells it."""
    subset: Path
    """The parent of the file or directory that is named after the split."""
    image_prefix: str = ""
    """If the file covers several splits, the prefix of this split's image paths."""


class TableSource(ABC):
    """The table files of a dataset, in a local directory or on the hub."""

    empty_hint: ClassVar[str]

    def __init__(
        self, root: Path, subset: str | None = None, split_flag: str | None = None
    ) -> None:
        """`split_flag` is the flag that selects the split, if the command has one."""
        self.root, self.subset, self.split_flag = root, subset, split_flag

    @abstractmethod
    def iter_levels(self) -> Iterator[list[Path]]:
        """Yield the table paths in groups. A split is read from the first group that has it."""

    @abstractmethod
    def list_sibling_files(self, subset: Path) -> list[Path]:
        """Return Parquet paths that include those of any image subset next to `subset`."""

    def fetch_files(self, files: Sequence[TableFile]) -> list[Path]:
        """Return the local paths of `files`, downloading them if necessary."""
        return [file.path for file in files]

    def find_files(self, split: str) -> list[TableFile]:
        """Return all shards of `split`, or an empty list. An exact name precedes an alias."""
        exact_names = VAL_SPLIT_NAMES if split == "val" else [split.lower()]
        for paths in self.iter_levels():
            files = self.select_subset(paths)
            if files := [file for file in files if is_split_alias(file.split, split)]:
                files = [file for file in files if file.split in exact_names] or files
                files = _exclude_image_subsets(files) or files
                # val.csv next to val.json is usually a conversion of it that was made for fusevqa.
                text_tables = [file for file in files if file.path.suffix.lower() in TABLE_SUFFIXES]
                return self._require_single_table(text_tables or files)
        return []

    def list_splits(self) -> list[str]:
        for paths in self.iter_levels():
            if names := {file.split for file in self.select_subset(paths)}:
                return sorted(names)
        return []

    def find_image_files(self, question_file: TableFile) -> list[TableFile]:
        """Return the files of the matching image subset, such as val_images for val_instructions.

        If that subset has only one split, it serves every split of questions.
        """
        files = list(map(self.parse_path, self.list_sibling_files(question_file.subset)))
        prefix_lengths = [_match_image_subset(file.subset, question_file.subset) for file in files]
        longest = max([0, *prefix_lengths])
        files = list(compress(files, (length == longest for length in prefix_lengths)))
        if len({file.split for file in files}) > 1:
            files = [file for file in files if is_split_alias(file.split, question_file.split)]
        return self._require_single_table(files) if files else []

    def build_missing_split_error(self, split: str) -> InputError:
        if names := self.list_splits():
            hint = "Name the validation table val."
            if self.split_flag:
                hint = f"To use one of those, give its name to {self.split_flag}."
            if split == "val" and self.split_flag in (None, "--data.split"):
                hint += " To use some training images instead, set --data.held_out_photos."
            elif self.split_flag == "--data.train_split":
                hint += " To score one, use systems that need no training questions."
            source = f"Subset {self.subset} of {self.root}" if self.subset else self.root
            return MissingSplitError(
                f"{source} has no split {split}, only {format_truncated_list(names, 12)}. {hint}"
            )
        files = (self.parse_path(path) for paths in self.iter_levels() for path in paths)
        if self.subset and (subsets := set(map(self._get_subset_name, files))):
            return InputError(
                f"{self.root} has no subset {self.subset}, only "
                f"{format_truncated_list(sorted(subsets), 24)}. Set --data.subset to one of those."
            )
        return MissingSplitError(f"Found no split {split} in {self.root}. {self.empty_hint}")

    def parse_path(self, path: Path) -> TableFile:
        """Take the split from the file name, or from a parent directory if the name is generic."""
        is_parquet = path.suffix.lower() == PARQUET_SUFFIX
        name = _SHARD_SUFFIX.sub("", path.stem.lower())
        if is_parquet:
            name = _PART_SUFFIX.sub("", name)
        if name == METADATA_STEM or (is_parquet and name in ("", "data", "part")):
            parents = [parent for parent in path.parents if parent.is_relative_to(self.root)]
            split_parents = [parent for parent in parents if is_standard_split(parent.name)]
            if directories := split_parents or parents[:-1]:
                return TableFile(path, directories[0].name.lower(), directories[0].parent)
        return TableFile(path, name or path.stem, path.parent)

    def select_subset(self, paths: Sequence[Path]) -> list[TableFile]:
        """Return the files whose subset is named `self.subset`, or else has all of its words."""
        files = list(map(self.parse_path, sorted(paths)))
        if not self.subset:
            return files
        words = set(split_words(self.subset))
        return [file for file in files if self._get_subset_name(file) == self.subset] or [
            file for file in files if words <= set(split_words(self._get_subset_name(file)))
        ]

    def _get_subset_name(self, file: TableFile) -> str:
        return "/".join(file.subset.parts[len(self.root.parts) :]) or "."

    def _require_single_table(self, files: list[TableFile]) -> list[TableFile]:
        """Check that `files` are the shards of one table, and that none is missing."""
        shards_by_table = defaultdict(list)
        for file in files:
            shards_by_table[file.subset, file.split, file.path.suffix].append(file)
        first_shards = [shards[0] for shards in shards_by_table.values()]
        if len({file.path.resolve() for file in first_shards}) > 1:
            subsets = sorted(set(map(self._get_subset_name, first_shards)))
            if len(subsets) > 1:
                candidates = f"the subsets {format_truncated_list(subsets, 24)}"
            else:
                candidates = format_truncated_list([file.path for file in first_shards])
            flags = " or ".join(filter(None, ["--data.subset", self.split_flag]))
            raise InputError(
                f"Split {files[0].split} of {self.root} could be any of {candidates}. "
                f"Choose with {flags}, or keep only one of them."
            )
        shards = next(iter(shards_by_table.values()))
        if (match := _SHARD_SUFFIX.search(shards[0].path.stem)) and int(match[1]) != len(shards):
            raise InputError(
                f"Found {len(shards)} shards of split {shards[0].split}, such as {shards[0].path}, "
                f"but expected {int(match[1])}. Download them again."
            )
        return shards


class LocalTableSource(TableSource):
    """Parquet files under a local directory. Those nearest to the root take precedence."""

    suffixes: ClassVar[tuple[str, ...]] = (PARQUET_SUFFIX,)
    empty_hint = "It has no Parquet files. For other table formats, set --data.name custom."

    def iter_levels(self) -> Iterator[list[Path]]:
        return self.iter_files_by_depth(self.suffixes)

    def iter_files_by_depth(self, suffixes: tuple[str, ...]) -> Iterator[list[Path]]:
        for level in iter_search_levels(self.root, "--data.root"):
            yield [
                Path(entry.path)
                for entries in level.values()
                for name, entry in entries.items()
                if name.endswith(suffixes) and not name.startswith(".") and entry.is_file()
            ]

    def list_sibling_files(self, subset: Path) -> list[Path]:
        return sorted(
            path
            for directory in subset.parent.glob("*")
            if _match_image_subset(directory, subset) >= 0
            for path in directory.rglob(f"*{PARQUET_SUFFIX}")
        )

    def find_files(self, split: str) -> list[TableFile]:
        files = super().find_files(split)
        if files and files[0].path.stem.lower() != METADATA_STEM and not self.subset:
            self._reject_shallower_tables(files[0], split)
        return files

    def contains_questions(self, path: Path) -> bool:
        return path.suffix.lower() == PARQUET_SUFFIX

    def _reject_shallower_tables(self, file: TableFile, split: str) -> None:
        """Reject a `file` that is deeper than other tables, since it may be stale.

        An example is old/val.csv with dev.csv in the root. val/val.csv is exempt.
        """
        directory_names = file.path.relative_to(self.root).parts[:-1]
        split_names = [file.split, *(VAL_SPLIT_NAMES if split in VAL_SPLIT_NAMES else ())]
        if len(directory_names) == 1 and directory_names[0].lower() in split_names:
            return
        for paths in islice(self.iter_files_by_depth(suffixes=("",)), len(directory_names)):
            if shallower := sorted(filter(self.contains_questions, paths)):
                fix = f"name it {file.path.stem}"
                if self.split_flag:
                    fix = f"give its name to {self.split_flag}"
                raise InputError(
                    f"Found {file.path}, but also {format_truncated_list(shallower)} nearer to "
                    f"--data.root. To use one of those, {fix}. To use the first, move it to "
                    f"{shallower[0].parent}, or set --data.root to {file.path.parent}."
                )


def _exclude_image_subsets(files: list[TableFile]) -> list[TableFile]:
    subsets = {file.subset for file in files}
    image_subsets = {
        subset for subset in subsets for other in subsets if _match_image_subset(subset, other) >= 0
    }
    return [file for file in files if file.subset not in image_subsets]


def _match_image_subset(image_subset: Path, question_subset: Path) -> int:
    """Return the length of PREFIX for siblings named PREFIX_images and PREFIX*, or else -1."""
    match = _IMAGE_SUBSET.fullmatch(image_subset.name.lower())
    is_sibling = image_subset.parent == question_subset.parent and image_subset != question_subset
    if match and is_sibling and question_subset.name.lower().startswith(match[1]):
        return len(match[1])
    return -1
