"""Match the entries of a predictions file to questions, and reject ids that are ambiguous.

A table without a `question_id` column has unstable ids: row numbers, or a column such as `id`.
For those, fusevqa saves a hash of each question, and cross-checks other programs' entries against
the images and questions that they mention.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fusevqa.data.cache import compute_digest
from fusevqa.data.datasets.benchmark import Benchmark
from fusevqa.data.io.cells import normalize_integer_ids
from fusevqa.data.io.columns import FALLBACK_ID_COLUMNS
from fusevqa.data.io.readers import Record, normalize_key
from fusevqa.data.metrics.normalization import canonicalize_text
from fusevqa.data.options import ROW_NUMBER
from fusevqa.data.records import Split
from fusevqa.errors import InputError, format_truncated_list

FORMAT_HINT = 'A predictions file has the form [{"question_id": 1, "answer": "yes"}, ...].'

# Keys of the samples that lmms-eval logs.
LMMS_INDEX_KEY = "doc_id"  # The 0-based row index in the dataset, never the question id.
LMMS_RESPONSE_KEY = "filtered_resps"
LMMS_TARGET_KEY = "target"

IMAGE_KEY = re.compile(r"image|img|photo|file|path", re.IGNORECASE)
_QUESTION_KEY = re.compile(r"(?:question|prompt|query|input)(?:_?text)?$", re.IGNORECASE)
_HASH_KEY = "question_hash"
# Image tokens, punctuation, spaces, and the number in DAQUAR's "... in the image3 ?".
_IGNORED_IN_QUESTION = re.compile(r"<image\d*>|(?<=image)\d+|\W+")
# A reworded prompt can equal another question by chance, but not for over this fraction of entries.
_MAX_MISMATCH_FRACTION = 0.1


class QuestionLabels(NamedTuple):
    """What identifies the questions in the predictions files that fusevqa writes."""

    ids: list[str]
    hashes: dict[str, str]
    """A content hash by id. Empty unless the ids are unstable."""
    benchmark: Benchmark


def build_question_labels(sample: Split, full_split: Split) -> QuestionLabels:
    hashes = _compute_question_hashes(full_split) if _has_unstable_ids(full_split) else {}
    return QuestionLabels(sample.get_column("question_id"), hashes, full_split.benchmark)


def list_id_keys(benchmark: Benchmark) -> list[str]:
    """Return the keys that may contain an entry's question id, in order of precedence."""
    table_keys = [benchmark.id_column] if benchmark.id_column else []
    return list(dict.fromkeys(["question_id", *table_keys, "ques_id", *FALLBACK_ID_COLUMNS]))


def resolve_question_ids(path: Path, entries: Sequence[Record], split: Split) -> list[str]:
    """Return each entry's question id, from its hash, its id key, or lmms-eval's row index."""
    if not entries:
        return []
    benchmark = split.benchmark
    # --data.columns.question_id declares the ids, and turns off hashes and cross-checks.
    is_declared = bool(benchmark.id_column and benchmark.location.columns.question_id)
    if benchmark.id_column and not is_declared and all(_HASH_KEY in entry for entry in entries):
        return _resolve_ids_by_hash(path, entries, split)

    raw_keys = {normalize_key(key): key for key in entries[0]}
    id_key = next((key for key in list_id_keys(benchmark) if key in raw_keys), None)
    if id_key is None:
        is_joined = "+" in split.name  # train+val has no single file for an index to refer to.
        if LMMS_INDEX_KEY in entries[0] and not is_joined:
            return _resolve_ids_by_index(path, entries, split)
        raise InputError(
            f"{path} has no question_id, only {format_truncated_list(entries[0], 12)}. "
            f"{FORMAT_HINT}"
        )

    ids = _extract_ids(path, entries, raw_keys[id_key])
    if id_key == benchmark.id_column or not _has_unstable_ids(split):
        ids = _restore_leading_zeros(path, ids, split)
    else:
        ids = normalize_integer_ids(ids)
    if not is_declared and _has_unstable_ids(split):
        _check_unstable_ids(path, dict(zip(ids, entries, strict=True)), id_key, split)
    elif not is_declared:
        _check_prompts(path, entries, ids, raw_keys[id_key], split)
    return ids


def align_to_sample(
    path: Path,
    ids: Sequence[str],
    answers: Sequence[str],
    full_split: Split,
    sample: Split,
    server_ids: Sequence[str],
) -> list[int]:
    """Return the index in `ids` of each question in `sample`.

    An id may repeat if its answers are equal, since distributed samplers pad their last batch.
    """
    index_by_id = dict(zip(ids, range(len(ids)), strict=True))
    sample_ids = sample.get_column("question_id")
    problems = []
    if len(index_by_id) < len(ids):
        repeated = dict.fromkeys(
            question_id
            for question_id, answer in zip(ids, answers, strict=True)
            if answer != answers[index_by_id[question_id]]
        )
        if repeated:
            examples = format_truncated_list(repeated)
            problems.append(f"{len(repeated):,} repeated ({examples}) with other answers")
    if missing := [question_id for question_id in sample_ids if question_id not in index_by_id]:
        problems.append(f"{len(missing):,} missing ({format_truncated_list(missing)})")
    if extra := index_by_id.keys() - full_split.get_column("question_id"):
        allowed_ids = server_ids or full_split.benchmark.get_unscored_ids(full_split.name)
        extra.difference_update(allowed_ids)
    if extra:
        examples = format_truncated_list(list(filter(extra.__contains__, index_by_id)))
        problems.append(f"{len(extra):,} extra, not in the split ({examples})")
    if problems:
        message = (
            f"The question ids in {path} do not match the {len(sample):,} questions of "
            f"{full_split.benchmark.name} {full_split.name}: {'; '.join(problems)}. Give each "
            "question one answer, and use the --data.split, --limit and --seed that the file was "
            "made with."
        )
        if _has_unstable_ids(full_split):
            message += f" Set --data.columns.question_id to its id column, or to {ROW_NUMBER}."
        raise InputError(message)
    return [index_by_id[question_id] for question_id in sample_ids]


def contains_question(prompt: object, question: str) -> bool:
    """Only the first line of `question` must occur, since programs format options differently."""
    text = str(prompt)
    return question in text or _normalize_text(question.partition("\n")[0]) in _normalize_text(text)


def _normalize_text(text: str) -> str:
    return _IGNORED_IN_QUESTION.sub("", text.casefold())


def _has_unstable_ids(split: Split) -> bool:
    return split.benchmark.id_column in (ROW_NUMBER, *FALLBACK_ID_COLUMNS)


def _extract_ids(path: Path, entries: Sequence[Record], key: str) -> list[str]:
    ids: list[str] = []
    for entry in entries:
        value = entry.get(key)
        if type(value) is float and value.is_integer():  # pandas writes the id 1000 as 1000.0.
            value = int(value)
        if type(value) not in (int, str, float) or value == "":
            raise InputError(f"Entry {len(ids) + 1:,} of {path} has no {key}. {FORMAT_HINT}")
        ids.append(str(value))
    return ids


def _index_column_by_id(split: Split, column: str) -> dict[str, str]:
    return dict(zip(split.get_column("question_id"), split.get_column(column), strict=True))


def _restore_leading_zeros(path: Path, ids: list[str], split: Split) -> list[str]:
    """LAVIS, pandas and spreadsheets parse ids as numbers, so GQA's 0712 becomes 712 or 712.0."""
    split_ids = split.get_column("question_id")
    if set(split_ids).issuperset(ids) or any(
        question_id[0] == "0" and question_id[1:2].isdigit() for question_id in ids
    ):
        return ids
    ids_by_number: dict[str, list[str]] = {}
    for question_id in split_ids:
        number = (question_id.lstrip("0") or "0") if question_id.isdecimal() else question_id
        ids_by_number.setdefault(number, []).append(question_id)
    restored_ids = []
    for number in map(str.strip, ids):
        candidates = (
            ids_by_number.get(number) or ids_by_number.get(number.removesuffix(".0")) or [number]
        )
        if len(candidates) > 1:
            raise InputError(
                f"The ids in {path} have lost their leading zeros, so {number} could be question "
                f"{candidates[0]} or {candidates[1]}. Write the ids as strings."
            )
        restored_ids.append(candidates[0])
    return restored_ids


def _compute_question_hashes(split: Split) -> dict[str, str]:
    """Map each id to a hash of its image id and question.

    Rows that share both are distinguished by their references, and then by their order.
    """
    pairs = list(zip(split.get_column("photo_id"), split.get_column("question"), strict=True))
    pair_counts, occurrence_counts = Counter(pairs), Counter[str]()
    hashes = {}
    for question_id, pair, references in zip(
        split.get_column("question_id"), pairs, split.get_column("references"), strict=True
    ):
        content = "\0".join([*pair, *references] if pair_counts[pair] > 1 else pair)
        occurrence_counts[content] += 1
        hashes[question_id] = compute_digest(f"{content}\0{occurrence_counts[content]}")[:16]
    return hashes


def _resolve_ids_by_hash(path: Path, entries: Sequence[Record], split: Split) -> list[str]:
    hashes = _compute_question_hashes(split)
    id_by_hash = {digest: question_id for question_id, digest in hashes.items()}
    unmatched_ids = [
        entry.get("question_id") for entry in entries if str(entry[_HASH_KEY]) not in id_by_hash
    ]
    if unmatched_ids:
        raise InputError(
            f"{len(unmatched_ids):,} answers in {path} are for questions or images that the "
            f"{split.name} table does not have (ids {format_truncated_list(unmatched_ids)}). "
            "Regenerate the file. If only paths or spelling changed, and no row moved, set "
            f"--data.columns.question_id {split.benchmark.id_column}."
        )
    return [id_by_hash[entry[_HASH_KEY]] for entry in entries]


def _resolve_ids_by_index(path: Path, entries: Sequence[Record], split: Split) -> list[str]:
    """Read `doc_id` as a row index in the data file, and verify it against every prompt."""
    columns = split.benchmark.read_questions(split.name)  # In file order; `split` is sorted.
    ids, questions, references = (columns[key] for key in ("question_id", "question", "references"))
    # VQAv2's target is a placeholder, so check a target only if it is some row's sole reference.
    sole_references = [texts[0].casefold() if len(texts) == 1 else None for texts in references]
    known_targets = set(sole_references)
    for entry in entries:
        index, prompt = entry.get(LMMS_INDEX_KEY), entry.get("prompt")
        target = str(entry.get(LMMS_TARGET_KEY))
        folded_target = target.casefold()
        if not prompt:
            cause = "it has no prompt to check that against"
        elif type(index) is not int or not 0 <= index < len(ids):
            cause = f"{split.name} has only {len(ids):,} questions"
        elif not contains_question(prompt, questions[index]):
            cause = f"it asks {str(prompt)[:80]!r}, where the data has {questions[index][:80]!r}"
        elif folded_target in known_targets and sole_references[index] not in (None, folded_target):
            cause = f"its target is {target!r}, where the data has {references[index][0]!r}"
        else:
            continue
        raise InputError(
            f"{path} has no question ids. {LMMS_INDEX_KEY} {index} is only a row index, and "
            f"{cause}. Use the --data.name and --data.split that it was made with, or give each "
            "sample its question_id."
        )
    return [ids[entry[LMMS_INDEX_KEY]] for entry in entries]


def _check_prompts(
    path: Path, entries: Sequence[Record], ids: Sequence[str], id_key: str, split: Split
) -> None:
    """Detect a program's own numbering, by prompts that are other questions of `split`."""
    if not (prompt_keys := list(filter(_QUESTION_KEY.search, entries[0]))):
        return
    question_by_id = _index_column_by_id(split, "question")
    prompts = {
        question_id: "\n".join(str(entry.get(key)) for key in prompt_keys)
        for question_id, entry in zip(ids, entries, strict=True)
        if question_id in question_by_id
    }
    max_mismatches = _MAX_MISMATCH_FRACTION * len(prompts)
    reworded_ids = [
        question_id
        for question_id, prompt in prompts.items()
        if not contains_question(prompt, question_by_id[question_id])
    ]
    if len(reworded_ids) <= max_mismatches:
        return
    questions = {_normalize_text(text.partition("\n")[0]) for text in split.list_unique("question")}
    questions.discard("")
    mismatched_ids = [
        question_id
        for question_id in reworded_ids
        if not questions.isdisjoint(map(_normalize_text, prompts[question_id].splitlines()))
    ]
    if len(mismatched_ids) > max_mismatches:
        first_id = mismatched_ids[0]
        raise InputError(
            f"In {path}, {id_key} is not the id of the question that {len(mismatched_ids):,} "
            f"entries ask: {first_id} asks {prompts[first_id][:80]!r}, and in the data "
            f"{question_by_id[first_id][:80]!r}. Give each entry its question_id in "
            f"{split.benchmark.name} {split.name}."
        )


def _check_unstable_ids(
    path: Path, entry_by_id: Mapping[str, Record], id_key: str, split: Split
) -> None:
    """Reject ids that contradict the table's rows, or that could refer to two of its columns."""
    id_column = split.benchmark.id_column or ROW_NUMBER
    table_ids = split.benchmark.candidate_ids[id_column]
    images_match = _verify_column(path, entry_by_id, split, "photo_id", IMAGE_KEY, _list_suffixes)
    questions_match = _verify_column(
        path, entry_by_id, split, "question", _QUESTION_KEY, _list_normalized_lines
    )
    has_unknown_ids = bool(entry_by_id.keys() - table_ids)  # `align_to_sample` reports those.
    if id_key == id_column or (images_match and questions_match) or has_unknown_ids:
        return
    for other_column, other_ids in split.benchmark.candidate_ids.items():
        is_plausible = other_column != ROW_NUMBER or entry_by_id.keys() <= set(other_ids)
        if is_plausible and any(
            other_id != table_id and other_id in entry_by_id
            for other_id, table_id in zip(other_ids, table_ids, strict=True)
        ):
            raise InputError(
                f"The {id_key} in {path} could be the table's {id_column} or its "
                f"{other_column or 'unnamed column'}. Set --data.columns.question_id to "
                f"{id_column} or to {other_column or 'a name that you give it'}. Release 0.1.0 "
                f"wrote {ROW_NUMBER}."
            )


def _verify_column(
    path: Path,
    entry_by_id: Mapping[str, Record],
    split: Split,
    column: str,
    key_pattern: re.Pattern[str],
    list_variants: Callable[[str], list[str]],
) -> bool:
    """Compare the entries' values under `key_pattern` with `column`, and return whether any match.

    Raise if an entry has the value of a different row. `list_variants` returns the ways to write a
    value, from most to least specific.
    """
    keys = list(filter(key_pattern.search, next(iter(entry_by_id.values()), {})))
    if not keys:
        return False
    expected_by_id = _index_column_by_id(split, column)
    values_by_variant = defaultdict(set)
    for value in set(expected_by_id.values()):
        for variant in list_variants(value):
            values_by_variant[variant].add(value)
    has_match = False
    for question_id, entry in entry_by_id.items():
        if (expected := expected_by_id.get(question_id)) is None:
            continue
        for actual in (str(entry.get(key)) for key in keys):
            candidates = next(filter(None, map(values_by_variant.get, list_variants(actual))), None)
            if candidates and expected not in candidates:
                raise InputError(
                    f"Entry {question_id} of {path} is about {actual!r}, but that row is about "
                    f"{expected!r}. If the table was sorted, undo that. To match by id anyway, set "
                    f"--data.columns.question_id {split.benchmark.id_column}."
                )
            has_match |= bool(candidates)
    return has_match


def _list_suffixes(path: str) -> list[str]:
    """Return the suffixes of `path`, longest first, each with and without the file extension."""
    parts = path.strip().replace("\\", "/").split("/")
    suffixes = ("/".join(parts[start:]) for start in range(len(parts)))
    return [variant for suffix in suffixes for variant in (suffix, posixpath.splitext(suffix)[0])]


def _list_normalized_lines(text: str) -> list[str]:
    """Return `text` and each of its lines, since a prompt has the question on a separate line."""
    return [canonicalize_text(line) for line in (text, *text.splitlines()) if line.strip()]
