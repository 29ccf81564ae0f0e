"""The data for the report's gallery: sampled images with their questions and answers."""

import base64
import io
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched, permutations, product, zip_longest
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
from jinja2.utils import htmlsafe_json_dumps
from numpy.typing import NDArray

from fusevqa.data.images import ImageRef
from fusevqa.data.records import Split
from fusevqa.errors import InputError, MissingImagesError
from fusevqa.evaluation.accuracy import FloatArray
from fusevqa.evaluation.inference import RunAnswers
from fusevqa.evaluation.report.formatting import format_points, truncate_middle
from fusevqa.evaluation.report.tables import count_frequent_types
from fusevqa.evaluation.scoring import ScoredEvaluation
from fusevqa.paths import get_public_image_id

MIN_CORRECT_SCORE = 50  # Out of 100.
_TYPE_COLUMNS = ("answer_type", "question_type")
_EXAMPLES_PER_FILTER = 3
_MAX_QUESTIONS_PER_IMAGE = 12
_MAX_REFERENCES = 12
_MAX_ANSWER_LENGTH = 300
_MAX_TEXT_LENGTH = 2000
_MAX_DISAGREEMENT_BYTES = 2_000_000

# At COCO's resolution and the low quality, about 400 AVIF images fit in the report: twice as many
# as with JPEG or WebP. A small gallery or a small image gets the high quality.
_MAX_SIDE, _SMALL_GALLERY_MAX_SIDE = 640, 1024
_LOW_QUALITY, _HIGH_QUALITY = 30, 45
_SMALL_GALLERY_SIZE = 100
_SMALL_IMAGE_PIXELS = 150_000
_ENCODING_BATCH_SIZE = 32


def build_gallery(scored: ScoredEvaluation, max_images: int, max_bytes: int) -> dict[str, Any]:
    """Return the JSON data for gallery.js, with the cards by descending priority."""
    split = scored.split
    is_correct = scored.scores >= MIN_CORRECT_SCORE
    card_rows = _sample_rows(is_correct, split, max_images, scored.results.data.seed)
    first_rows = [rows[0] for rows in card_rows]
    images = _find_images(split, sorted(first_rows))
    urls = list(encode_thumbnails([images.get(row) for row in first_rows], max_bytes))
    # `split` has only the counted questions, whereas a run's answers cover all questions.
    answer_rows = np.flatnonzero(scored.is_counted)
    caption_rows = answer_rows[first_rows[: len(urls)]].tolist()
    system_captions = [
        run.get_captions(caption_rows) if run.get_captions and urls else [""] * len(urls)
        for run in scored.answers
    ]
    cards: list[dict[str, Any]] = []
    for rows, url, *captions in zip(card_rows, urls, *system_captions, strict=False):
        records = split.questions.data.table.take(rows).to_pylist()
        names = list_image_names(records[0]["photo_id"], images.get(rows[0]))
        card = {
            "imageUrl": url,
            "names": list(map(truncate_middle, names)),
            "captions": [truncate_middle(text, _MAX_TEXT_LENGTH) for text in captions],
            "questions": [
                _serialize_question(record, scored.answers, answer_rows[row], scored.scores[:, row])
                for record, row in zip(records, rows, strict=True)
            ],
        }
        cards.append(card)
    card_types = [question["types"] for card in cards for question in card["questions"]]
    return {
        "cards": cards,
        "disagreements": _count_disagreements(is_correct, split, card_types),
        "minCorrectScore": MIN_CORRECT_SCORE,
    }


def _sample_rows(
    is_correct: NDArray[np.bool_], split: Split, max_images: int, seed: int
) -> list[list[int]]:
    """Return the question rows of each card. `is_correct` is [systems, questions].

    Up to half of the images provide examples of each type and of each pair's disagreements. The
    rest are random.
    """
    order = np.argsort(split.compute_shuffle_ranks(seed), kind="stable")
    shuffled = is_correct.take(order, axis=1)  # Unlike indexing, `take` keeps rows contiguous.
    disagreement_masks = (first & ~second for first, second in permutations(shuffled, 2))
    # Slice before indexing: a slice of `order[mask]` would keep that array alive for every pair.
    examples = [order[np.flatnonzero(mask)[:_EXAMPLES_PER_FILTER]] for mask in disagreement_masks]
    for column in _TYPE_COLUMNS:
        type_names, type_indices = split.encode_categories(column)
        shuffled_types = type_indices[order]
        examples += [
            order[shuffled_types == type_names.index(name)][:_EXAMPLES_PER_FILTER]
            for name in count_frequent_types(split, column)
        ]
    interleaved = [row for rows in zip_longest(*examples) for row in rows if row is not None]

    rows_by_image: dict[int, list[int]] = {}
    for candidates, limit in ((np.array(interleaved), max_images // 2), (order, max_images)):
        image_indices = split.photo_of_question[candidates].tolist()
        for row, image_index in zip(candidates.tolist(), image_indices, strict=True):
            if image_index in rows_by_image or len(rows_by_image) < limit:
                image_rows = rows_by_image.setdefault(image_index, [])
                if len(image_rows) < _MAX_QUESTIONS_PER_IMAGE and row not in image_rows:
                    image_rows.append(row)
    return list(map(sorted, rows_by_image.values()))


def _serialize_question(
    record: dict[str, Any], runs: Sequence[RunAnswers], answer_row: int, scores: FloatArray
) -> dict[str, Any]:
    references = Counter(record["references"]).most_common(_MAX_REFERENCES)
    return {
        "id": truncate_middle(record["question_id"]),
        "text": truncate_middle(record["question"], _MAX_TEXT_LENGTH),
        "types": [truncate_middle(record[column]) for column in _TYPE_COLUMNS],
        "references": [
            (truncate_middle(text, _MAX_ANSWER_LENGTH), count) for text, count in references
        ],
        "answers": [truncate_middle(run.texts[answer_row], _MAX_ANSWER_LENGTH) for run in runs],
        "scores": scores.round(1).tolist(),
        "confidences": [
            f"{format_points(100 * run.confidences[answer_row], 0)}%" if run.confidences else None
            for run in runs
        ],
    }


def _count_disagreements(
    is_correct: NDArray[np.bool_], split: Split, card_types: Sequence[Sequence[str]]
) -> list[list[Any] | None]:
    """Count, over all questions, how often one system is correct and another is not.

    Return four tables: unfiltered, by answer type, by question type, and by both. A table that
    exceeds the size limit is None. In the others, a missing combination of types has no questions.
    """
    rows_by_types = defaultdict(list)
    for row, type_names in enumerate(zip(*map(split.get_column, _TYPE_COLUMNS), strict=True)):
        rows_by_types[type_names].append(row)
    # The page's filters offer only the types on the cards. None stands for an unset filter.
    answer_options = {None, *(answer_type for answer_type, _ in card_types)}
    question_options = {None, *(question_type for _, question_type in card_types)}
    tables: list[list[Any] | None] = []
    remaining_bytes = _MAX_DISAGREEMENT_BYTES
    for by_question_type, by_answer_type in product([False, True], repeat=2):
        groups: defaultdict[tuple[str | None, str | None], list[int]] = defaultdict(list)
        for (answer_type, question_type), rows in rows_by_types.items():
            # Names that are equal after truncation share one option.
            answer_option = truncate_middle(answer_type) if by_answer_type else None
            question_option = truncate_middle(question_type) if by_question_type else None
            if answer_option in answer_options and question_option in question_options:
                groups[answer_option, question_option] += rows
        table, table_bytes = [], 0
        for options, rows in sorted(groups.items()):
            correct = is_correct[:, rows].astype(float)  # NumPy's integer matmul is much slower.
            # [correct system, incorrect system]
            counts = correct.sum(axis=1, keepdims=True) - correct @ correct.T
            table.append({"types": options, "counts": counts.astype(int).tolist()})
            table_bytes += len(htmlsafe_json_dumps(table[-1]))
            if table_bytes > remaining_bytes:
                tables.append(None)
                break
        else:
            tables.append(table)
            remaining_bytes -= table_bytes
    return tables


def _find_images(split: Split, rows: list[int]) -> dict[int, ImageRef]:
    """Map ascending question rows, one per image, to their images.

    Predictions files are scored without images, so a missing image is omitted and not an error.
    """
    if not rows:
        return {}
    if split.image_table is not None:
        return dict(zip(rows, split.get_images(split.photo_of_question[rows]), strict=True))
    try:
        return dict(zip(rows, split.select_rows(np.array(rows)).find_images(), strict=True))
    except MissingImagesError as error:
        flags = zip(rows, error.missing_mask, strict=False)
        return _find_images(split, [row for row, is_missing in flags if not is_missing])
    except InputError:
        return {}


def list_image_names(image_id: str, image: ImageRef | None) -> list[str]:
    """Return the display name, followed by search aliases. No name contains a local path."""
    id_path = PureWindowsPath(image_id)  # It splits on both kinds of slash.
    public_id = get_public_image_id(image_id)
    file = PureWindowsPath(image.member) if image else id_path
    display_name = file.name if file.suffix and not id_path.suffix else public_id
    return list(dict.fromkeys([display_name, public_id, file.name, file.stem]))


def encode_thumbnails(images: Sequence[ImageRef | None], max_bytes: int) -> Iterator[str | None]:
    """Yield a data URL per image, or None if unreadable. Stop soon after exceeding `max_bytes`."""
    encode = partial(_encode_thumbnail, is_small_gallery=len(images) <= _SMALL_GALLERY_SIZE)
    total_bytes = 0
    with ThreadPoolExecutor() as pool:
        for batch in batched(images, _ENCODING_BATCH_SIZE):
            for url in pool.map(encode, batch):
                total_bytes += len(url or "")
                yield url
            if total_bytes > max_bytes:
                return


def _encode_thumbnail(image: ImageRef | None, *, is_small_gallery: bool) -> str | None:
    if image is None:
        return None
    max_side = _SMALL_GALLERY_MAX_SIDE if is_small_gallery else _MAX_SIDE
    try:
        thumbnail = image.open(min_side=max_side)
    except Exception:  # Decoders raise many exception types, and no score depends on this image.
        return None
    thumbnail.thumbnail((max_side, max_side))
    thumbnail.info.clear()  # Otherwise `save` would copy the file's metadata.
    is_small_image = thumbnail.width * thumbnail.height <= _SMALL_IMAGE_PIXELS
    quality = _HIGH_QUALITY if is_small_gallery or is_small_image else _LOW_QUALITY
    buffer = io.BytesIO()
    thumbnail.save(buffer, "AVIF", quality=quality, speed=10, max_threads=1)
    return f"data:image/avif;base64,{base64.b64encode(buffer.getvalue()).decode()}"
