"""`--data.name hub`: a dataset on the Hugging Face hub, or a local copy of its Parquet files."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from fusevqa.data.datasets.table import TableBenchmark
from fusevqa.data.io.hub import HubTableSource
from fusevqa.data.io.splits import LocalTableSource, TableSource, normalize_split_name
from fusevqa.data.metrics import vqa
from fusevqa.paths import is_hub_id

_BENCHMARK_ALIASES = {"vqarad": "vqa_rad", "mathvision": "math_vision"}
_BENCHMARK_PUBLISHERS = (
    "lmms-lab",
    "lmms-lab-encoder",
    "huggingfacem4",
    "mathllms",
    "flaviagiammarino",
)
_VQA_REFERENCE_COUNT = 10  # Per question, in VQAv2, OK-VQA, TextVQA and VizWiz.


class HubBenchmark(TableBenchmark):
    name = "hub"
    paths_relative_to_root = True
    unreadable_image_hint = "Remove their rows from a copy of the dataset."

    uses_official_metric = False
    """True for a copy of VQAv2, which is scored as the official VQA script does."""

    @cached_property
    def tables(self) -> TableSource:
        if is_hub_id("/".join(str(self.root).split("/")[:2])):
            return HubTableSource(str(self.root), self.location.subset, self.split_flag)
        return LocalTableSource(self.root, self.location.subset, self.split_flag)

    def read_questions(self, split: str) -> dict[str, list[Any]]:
        columns = super().read_questions(split)
        has_ten_references = set(map(len, columns["references"])) == {_VQA_REFERENCE_COUNT}
        self.splits_share_no_photos = has_ten_references and (
            not self.root.exists() or any(map(_is_vqa_annotation, self.first_record.values()))
        )
        is_vqav2 = has_ten_references and (
            self.get_canonical_names(split)[0] == "vqav2"
            or "multiple_choice_answer" in self.column_keys
        )
        # Check the owner, not the name: a private dataset may be named after a benchmark.
        owner = self.root.parts[0].lower() if isinstance(self.tables, HubTableSource) else None
        self.is_public = is_vqav2 or owner in _BENCHMARK_PUBLISHERS
        if is_vqav2 and self.location.metric != "exact_match":
            self.uses_official_metric, self.rule = True, None
        return columns

    def get_canonical_names(self, split: str) -> tuple[str, str]:
        name = re.sub(r"[\W_]", "", str(self.source).rpartition("/")[2].lower())
        return _BENCHMARK_ALIASES.get(name, name), normalize_split_name(split)

    def clean_up(self, raw: str) -> str:
        return vqa.clean_answer(raw) if self.uses_official_metric else super().clean_up(raw)

    def score(self, answer: str, references: Sequence[str], lenient: bool = False) -> float:
        score_answer = vqa.compute_vqa_accuracy if self.uses_official_metric else super().score
        return score_answer(answer, references, lenient)

    def canonicalize_answer(self, answer: str) -> str:
        return answer if self.uses_official_metric else super().canonicalize_answer(answer)

    def normalize_for_wups(self, text: str) -> str:
        if self.uses_official_metric:
            return vqa.normalize_answer(text)
        return super().normalize_for_wups(text)


def _is_vqa_annotation(cell: Any) -> bool:
    """Return whether `cell` is a list of `{"answer": ...}` records, or a record of such lists."""
    record = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(record, dict) and "answer" in record
