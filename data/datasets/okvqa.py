"""OK-VQA: VQA's file format and metric on COCO images, with stemmed references."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

from fusevqa.data.datasets.vqav2 import (
    Annotation,
    AnnotationFile,
    OfficialFile,
    QuestionFile,
    VQAv2,
)
from fusevqa.data.metrics import vqa

_INFLECTION_SUFFIXES = ("s", "ing")
_MAX_QUESTION_COUNT = 20_000  # OK-VQA has 14,055 in total. VQA v1's val alone has 121,512.


class OKVQA(VQAv2):
    name = "okvqa"
    splits = ("train", "val")
    published = None
    rule = "Answers are stemmed, as OK-VQA's references are, and then scored by the VQA rule."

    def get_official_files(self, split: str) -> list[OfficialFile]:
        names = f"OpenEnded_mscoco_{split}2014_questions", f"mscoco_{split}2014_annotations"
        return [OfficialFile(f"{name}.json", f"{name}.json.zip") for name in names]

    def detect_other_benchmark(
        self, question_file: QuestionFile, annotation_file: AnnotationFile
    ) -> str | None:
        """VQA v1 uses the same file names, so check the content."""
        description = question_file.description + annotation_file.description
        description = re.sub(r"[\W_]", "", description).lower()
        has_raw_answers = any(
            annotation.answers[0].raw_answer for annotation in annotation_file.annotations[:1]
        )
        if "okvqa" in description or annotation_file.question_types or has_raw_answers:
            return None
        if "vqa" in description or len(question_file.questions) > _MAX_QUESTION_COUNT:
            return "VQA v2" if "v20" in description else "VQA v1"
        return None

    def extract_references(self, annotations: Sequence[Annotation]) -> list[list[str]]:
        """Also recover the authors' word-to-stem mapping, by aligning `raw_answer` and `answer`."""
        pair_counts: Counter[tuple[str, str]] = Counter()
        for annotation in annotations:
            for reference in annotation.answers:
                words, stems = reference.raw_answer.lower().split(), reference.answer.split()
                if len(words) == len(stems):
                    pair_counts.update(zip(words, stems, strict=True))
        # In ascending frequency, so that each word ends up with its most frequent stem.
        self.stems = dict(pair for pair, _ in reversed(pair_counts.most_common()))
        return super().extract_references(annotations)

    def score(self, answer: str, references: Sequence[str], lenient: bool = False) -> float:
        """VQA accuracy after stemming `answer`. This approximates the authors' stemmer."""
        if self.is_exact_match(references):
            return super().score(answer, references, lenient)
        answer, references = vqa.prepare_for_scoring(answer, references, lenient)
        reference_words = sorted(
            {word for reference in references for word in reference.split()},
            key=lambda word: (len(word), word),
        )
        answer_words = [
            word if word in reference_words else self.stems.get(word, word)
            for word in answer.split()
        ]
        # For words missing from `self.stems`: map a plural or -ing form to the first uninflected
        # word with the same Porter stem.
        stem = _load_porter_stemmer()
        base_word_by_stem = {
            stem(word): word
            for word in reversed([*reference_words, *answer_words])
            if not word.endswith(_INFLECTION_SUFFIXES)
        }

        def remove_inflections(words: Sequence[str]) -> str:
            return " ".join(
                base_word_by_stem.get(stem(word), stem(word))
                if word.endswith(_INFLECTION_SUFFIXES)
                else word
                for word in words
            )

        return vqa.compute_consensus_score(
            remove_inflections(answer_words),
            [remove_inflections(reference.split()) for reference in references],
        )


@cache
def _load_porter_stemmer() -> Callable[[str], str]:
    from nltk.stem.porter import PorterStemmer  # Slow to import. Needs no WordNet download.

    stemmer = PorterStemmer()
    return cache(lambda word: str(stemmer.stem(word, to_lowercase=False)))
