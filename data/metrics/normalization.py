"""Text normalization and accuracy for custom data, whose references are not pre-normalized.

The official VQA normalization does not suit such data. It distinguishes "3" from "3.0" and one
Unicode form from another, but equates "-5" with "5" and "C++" with "C".
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from fusevqa.data.metrics.vqa import MIN_REFERENCES, WORD_REPLACEMENTS, compute_consensus_score

_ASCII_PUNCTUATION = str.maketrans(
    dict.fromkeys("\u2018\u2019\u201a\u02bc\u00b4`\u2032", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb\u2033", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys("\u00ad\u200b\u200e\u200f\u2060\ufeff", "")
    | {"\u3002": ".", "\u0964": "."}
)
_PRESERVED_DECOMPOSITIONS = ("<super>", "<sub>", "<fraction>")  # NFKD would turn 10² into 102.
_UNITS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen""".split()  # noqa: SIM905
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()  # noqa: SIM905
_VALUE_BY_WORD = {word: value for value, word in enumerate(_UNITS)} | {
    word: 10 * tens for tens, word in enumerate(_TENS, 2)
}
_NUMBER_WORDS = re.compile(
    rf"(?<![\w'])(?:(?:{'|'.join(_TENS)})[- ](?:{'|'.join(_UNITS[1:10])})"
    rf"|{'|'.join(_VALUE_BY_WORD)})(?![\w'])"
)
_LETTER = r"[^\W\d]"
_THOUSANDS = re.compile(r"(?<![\w.,(\[])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
# A decimal that follows a word is excluded: it may be a version number, where 3.10 is not 3.1.
_DECIMAL = re.compile(rf"(?<![\w.,])(?<!{_LETTER} )(\d*)\.(\d+)(?![\d.,])")
_FINAL_PUNCTUATION = re.compile(r"(?<![.,;!? ])((?<=\d)!?)?[.,;!? ]*\Z")  # 5! is a factorial.
_ARTICLE = re.compile(r"(?<!\S)(?:an?|the) (?=\w)")
_ABBREVIATION_PERIOD = re.compile(rf"(?<=\b{_LETTER})\.")
# Punctuation between words. Punctuation between digits, and signs, are significant.
_WORD_SEPARATOR = re.compile(
    rf"(?<={_LETTER})(?:[-/_,.]| - )(?={_LETTER})|(?<={_LETTER})-(?=\d)|(?<=\d)-(?={_LETTER})"
    rf'|[(\[](?={_LETTER})|(?<={_LETTER})[)\]]|[,;.](?= )|["?]'
)


def compute_custom_accuracy(
    answer: str, references: Sequence[str], multiline: bool = True, *, exact_match: bool = False
) -> float:
    """Score the first line of `answer` from 0 to 1. With `multiline`, also try all of it.

    With `exact_match`, or fewer than `MIN_REFERENCES` references, matching any one scores 1.
    Otherwise the references are votes, as in VQA accuracy.
    """
    candidates = {answer.strip().partition("\n")[0]}
    if multiline:
        candidates.add(answer)
    if exact_match or len(references) < MIN_REFERENCES:
        canonical_forms = set(map(canonicalize_text, candidates))
        return float(not canonical_forms.isdisjoint(map(canonicalize_text, references)))
    votes = list(map(normalize_for_voting, references))
    return max(compute_consensus_score(normalize_for_voting(text), votes) for text in candidates)


@lru_cache(maxsize=2**18)
def canonicalize_text(text: str) -> str:
    """Normalize case, whitespace, Unicode form, quotes, final punctuation and number format."""
    if not (text := text.translate(_ASCII_PUNCTUATION)).isascii():
        text = "".join(map(_decompose_character, text))
    text = " ".join(unicodedata.normalize("NFC", text.casefold()).split())
    stripped = _FINAL_PUNCTUATION.sub(r"\1", text)
    if len(stripped) > 2 and stripped[0] == stripped[-1] and stripped[0] in "'\"":
        stripped = _FINAL_PUNCTUATION.sub(r"\1", stripped[1:-1]).lstrip()
    text = _NUMBER_WORDS.sub(_convert_to_digits, stripped or text)
    text = _THOUSANDS.sub(lambda match: match[0].replace(",", ""), text)
    return _DECIMAL.sub(_normalize_decimal, text)


@lru_cache(maxsize=2**18)
def normalize_for_voting(text: str) -> str:
    """Canonicalize `text`, and drop articles and word separators as VQA accuracy does."""
    text = canonicalize_text(text)
    stripped = _ABBREVIATION_PERIOD.sub("", _ARTICLE.sub("", text))
    words = _WORD_SEPARATOR.sub(" ", stripped).split() or [text]
    return " ".join(WORD_REPLACEMENTS.get(word, word) for word in words)


def index_spellings(answers: Iterable[str]) -> dict[str, str]:
    """Map each canonical form to its first spelling in `answers`."""
    spellings: dict[str, str] = {}
    for answer in answers:
        spellings.setdefault(canonicalize_text(answer), answer)
    return spellings


@lru_cache(maxsize=1)
def build_spelling_mapper(answers: tuple[str, ...]) -> Callable[[str], str]:
    """Return a function that maps a text to its equivalent in `answers`, or else to itself."""
    vocabulary, spellings = set(answers), index_spellings(answers)
    return lambda text: text if text in vocabulary else spellings.get(canonicalize_text(text), text)


def _decompose_character(character: str) -> str:
    is_preserved = unicodedata.decomposition(character).startswith(_PRESERVED_DECOMPOSITIONS)
    return character if is_preserved else unicodedata.normalize("NFKD", character)


def _convert_to_digits(match: re.Match[str]) -> str:
    return str(sum(_VALUE_BY_WORD[word] for word in re.split("[- ]", match[0])))


def _normalize_decimal(match: re.Match[str]) -> str:
    """Add a leading zero and drop trailing zeros: .50 becomes 0.5, and 3.0 becomes 3."""
    return f"{match[1] or 0}.{match[2].rstrip('0')}".removesuffix(".")
