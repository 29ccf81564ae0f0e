"""The official VQA accuracy, and the default post-processing of a model's answers."""

import re
from collections.abc import Sequence
from functools import lru_cache

# With one reference left out, three of the rest must match. Fewer than four could never score 1.
MIN_REFERENCES = 4

_PUNCTUATION = frozenset(';/[]"{}()=+\\_-><@`,?!')
_THOUSANDS_SEPARATOR = re.compile(r"[0-9],[0-9]")
_PERIOD = re.compile(r"\.(?![0-9])")
# The official script passes `re.UNICODE` (32) as the `count` argument of `sub`.
_MAX_REMOVED_PERIODS = 32
_ARTICLES = frozenset({"a", "an", "the"})
_NUMBER_WORDS = {
    word: str(value)
    for value, word in enumerate("zero one two three four five six seven eight nine ten".split())  # noqa: SIM905
}
_CONTRACTIONS = """
    'ow's'at 'twas ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't
    hadn't've hasn't haven't he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am
    might've mightn't mightn't've must've mustn't needn't not've o'clock oughtn't shan't she'd've
    should've shouldn't shouldn't've somebody'd somebody'd've somebody'll somebody's someone'd
    someone'd've someone'll someone's something'd something'd've something'll that's there'd
    there'd've there're there's they'd they'd've they'll they're they've wasn't we'd've we've
    weren't what'll what're what's what've when's where'd where's where've who'd who'd've who'll
    who's who've why'll why're why's won't would've wouldn't wouldn't've y'all y'all'd've y'all'll
    you'd you'd've you'll you're you've
"""
# Number words become digits, and a contraction that lacks exactly one apostrophe regains it.
WORD_REPLACEMENTS = {"none": "0", **_NUMBER_WORDS} | {
    word[:index] + word[index + 1 :]: word
    for word in _CONTRACTIONS.split()
    for index, character in enumerate(word)
    if character == "'"
}


def compute_vqa_accuracy(
    answer: str, references: Sequence[str], always_normalize: bool = False
) -> float:
    """Score one answer from 0 to 1, exactly as the official VQA script does.

    That script normalizes only if the references differ. `always_normalize` follows lmms-eval.
    With fewer than `MIN_REFERENCES` references, the metric is exact match with any of them.
    """
    if len(references) < MIN_REFERENCES:
        normalize = normalize_answer if always_normalize else _normalize_for_exact_match
        return float(normalize(answer) in map(normalize, references))
    return compute_consensus_score(*prepare_for_scoring(answer, references, always_normalize))


def prepare_for_scoring(
    answer: str, references: Sequence[str], always_normalize: bool
) -> tuple[str, list[str]]:
    """Return `answer` and `references` in the form in which the official script compares them."""
    unique_references = set(map(_to_single_line, set(references)))
    if always_normalize or len(unique_references) > 1:
        return normalize_answer(answer), list(map(normalize_answer, references))
    return _to_single_line(answer), list(unique_references) * len(references)


def compute_consensus_score(answer: str, references: Sequence[str]) -> float:
    """Return the mean of min(1, matches / 3) over all leave-one-out subsets of `references`."""
    match_count = references.count(answer)
    other_count = len(references) - match_count
    # A subset has one match fewer if it omits a matching reference, and all matches otherwise.
    total = match_count * min(match_count - 1, 3) + other_count * min(match_count, 3)
    return total / (3 * len(references))


@lru_cache(maxsize=2**18)
def normalize_answer(text: str) -> str:
    """Apply the official script's rules for punctuation, numbers, articles and contractions."""
    text = _to_single_line(text)
    has_thousands = _THOUSANDS_SEPARATOR.search(text)
    replacements = {
        ord(mark): "" if has_thousands or f"{mark} " in text or f" {mark}" in text else " "
        for mark in _PUNCTUATION.intersection(text)
    }
    text = _PERIOD.sub("", text.translate(replacements), count=_MAX_REMOVED_PERIODS)
    words = (word for word in text.lower().split() if word not in _ARTICLES)
    return " ".join(WORD_REPLACEMENTS.get(word, word) for word in words)


def clean_answer(raw: str) -> str:
    """Rewrite a model's output in the annotators' style: "A dog." becomes "dog".

    The metric does not normalize against unanimous references, so "Yes." would score 0. Inner
    punctuation is preserved for the same reason: all ten references may be "t-shirt" or "10:30".
    """
    words = raw.strip().partition("\n")[0].lower().lstrip('"').rstrip('.,!?" \t\r').split()
    if len(words) > 1 and words[0] in _ARTICLES:
        del words[0]
    answer = " ".join(words)
    return _NUMBER_WORDS.get(answer, answer)


def is_reference(answer: str, references: Sequence[str]) -> bool:
    """Whether `answer` equals a reference, ignoring case, outer whitespace and a final period."""
    return _normalize_for_exact_match(answer) in map(_normalize_for_exact_match, references)


def get_majority_answer(references: Sequence[str]) -> str:
    """Return the most frequent reference, or the first of them in a tie."""
    return max(references, key=references.count, default="")


def infer_answer_type(references: Sequence[str]) -> str:
    """Return "yes/no", "number" or "other", for data without answer types."""
    majority_answer = normalize_answer(get_majority_answer(references))
    if majority_answer in ("yes", "no"):
        return "yes/no"
    is_number = majority_answer.isdigit() and _normalize_for_exact_match(references[0]) != "none"
    return "number" if is_number else "other"


def infer_question_type(question: str) -> str:
    """Return the first two words, for data without question types."""
    return " ".join(question.lower().split()[:2])


def _to_single_line(text: str) -> str:
    return text.replace("\n", " ").replace("\t", " ").strip()


def _normalize_for_exact_match(text: str) -> str:
    return text.strip().removesuffix(".").rstrip().casefold()
