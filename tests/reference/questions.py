"""Synthetic questions that together cover every branch of the official VQA normalization.

A probe is a tuple of an answer and its possible normalized forms. Each form appears a different
number of times among the references, so the score identifies the form that a scorer produced.
"""

import random
from itertools import product
from string import punctuation

WORDS = ["bo", "ka", "zu", "mip", "vel", "dax"]
NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
# The official script does not restore these contractions, but a reimplementation might.
EXTRA_CONTRACTIONS = "he'll i'd i'll it's she'd she'll that'll we'd we'll we're what'd"


def generate_questions(contractions):
    rng = random.Random(0)
    cases_by_type = {
        "punctuation marks": expand_probes(generate_punctuation_probes(), rng),
        "full stops": expand_probes(generate_period_probes(), rng),
        "number words": expand_probes(generate_number_probes(), rng),
        "leading articles": expand_probes(generate_article_probes(), rng),
        "lost apostrophes": expand_probes(generate_contraction_probes(contractions), rng),
        "other alphabets": expand_probes(generate_unicode_probes(), rng),
        "unanimous references": generate_unanimous_cases(),
        "matching references": (("bo", ["bo"] * n + ["ka"] * (10 - n)) for n in range(11)),
        "random mixtures": (generate_random_case(rng) for _ in range(100)),
    }
    return [
        {
            "question_type": question_type,
            "answer_type": rng.choice(["yes/no", "number", "other"]),
            "answer": answer,
            "references": references,
        }
        for question_type, cases in cases_by_type.items()
        for answer, references in cases
    ]


def expand_probes(probes, rng):
    """Yield (answer, ten shuffled references) for each probe."""
    for answer, *forms in probes:
        references = [form for count, form in enumerate(forms, 1) for _ in range(count)]
        references += ["x"] * (10 - len(references))
        yield answer, rng.sample(references, 10)


def generate_punctuation_probes():
    for mark in punctuation:
        yield f"bo{mark}ka", "boka", "bo ka"
        yield f"bo{mark}ka{mark} zu", "boka zu", "bo ka zu"
        yield f"bo{mark}ka {mark}zu", "boka zu", "bo ka zu"
        yield f"1,2 bo{mark}ka", "12 boka", "12 bo ka", "1 2 bo ka"
    for space in "\t\n\r":
        yield f"bo-ka-{space}zu", "boka zu", "bo ka zu"
        yield f"bo-ka-{space}", "boka", "bo ka"
    yield "1,bo-ka", "1boka", "1 bo ka"
    yield "bo-ka,1", "boka1", "bo ka 1"
    yield "bo-ka/ zu", "boka zu", "bo ka zu"
    # The space that replaces one mark must not count as adjacent to the next, in either order.
    yield "bo;-ka-zu;mip", "bo ka zu mip", "bo kazu mip", "bo ka zumip"


def generate_period_probes():
    yield "1.5", "15", "1 5"
    yield ".5", "5"
    yield "5.", "5"
    yield "1. 5", "1 5", "15"
    yield "bo.5", "bo5", "bo 5"
    yield "5.bo", "5bo", "5 bo"
    yield "1,2.-5", "125", "12.5"
    for count in (3, 32, 33):
        yield "bo" + "." * count, "bo"


def generate_number_probes():
    for value, word in enumerate(NUMBERS):
        yield word, str(value)
        yield f"Bo-{word.upper()}.", f"bo {value}"
    yield "none", "0"
    yield "no", "0"
    yield "tenbo", "10bo"


def generate_article_probes():
    for word in ("a", "an", "the", "The", "some"):
        yield f"{word} bo", "bo"
        yield f"bo {word}-ka", "bo ka"
        yield word, ""


def generate_contraction_probes(contractions):
    """Yield each contraction with every non-empty subset of its apostrophes removed."""
    spellings = {word.lower() for word in contractions} | set(EXTRA_CONTRACTIONS.split())
    longest_spellings = {word.replace("'", ""): word for word in sorted(spellings, key=len)}
    for word in sorted(longest_spellings.values()):
        for characters in product(*(("'", "") if char == "'" else char for char in word)):
            if (spelling := "".join(characters)) != word:
                yield spelling, word
    yield "Bo DONT.", "bo don't"
    yield "Im", "I'm"


def generate_unicode_probes():
    yield "BÖ", "bö", "bo"
    yield "Boß", "boss", "boß"
    yield "bo\N{NO-BREAK SPACE}ka", "boka", "bo ka"
    yield "bo\N{EN DASH}ka", "boka", "bo ka"
    yield "don\N{RIGHT SINGLE QUOTATION MARK}t", "don't"
    three = "\N{ARABIC-INDIC DIGIT THREE}"
    yield f"{three},{three}", f"{three}{three}", f"{three} {three}"
    yield f"{three}.{three}", f"{three}{three}"


def generate_unanimous_cases():
    pairs = [("Bo", "bo"), ("bo.", "bo"), ("a bo", "bo"), ("two", "2"), ("dont", "don't")]
    pairs += [(f"bo{space}ka", "bo ka") for space in ("-", "\t", "\n", "\r", "  ")]
    for raw, normalized in [*pairs, (" bo\n", "bo")]:
        yield raw, [normalized] * 10
        yield normalized, [raw] * 10
        yield raw, [raw] * 10
        # The uppercase answer matches only if `raw` counts as different, enabling normalization.
        yield f"{normalized.upper()}!", [normalized] * 9 + [raw]


def generate_random_case(rng):
    phrases = [rng.sample([*WORDS, "two", "2", "1,000", "isnt"], 2) for _ in range(4)]

    def generate_text():
        first, second = rng.choice(phrases)
        prefix = rng.choice(["", "", " ", "a ", "The ", '"', "("])
        separator = rng.choice([" ", " ", "  ", "\t", "\n", ", ", rng.choice(punctuation)])
        suffix = rng.choice(["", "", ".", "!", " ?", "\n"])
        return rng.choice([str, str.upper, str.title])(prefix + first + separator + second + suffix)

    return generate_text(), [generate_text() for _ in range(10)]
