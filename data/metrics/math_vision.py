"""MATH-Vision's metric: extract the final answer of a response, normalize it, and compare.

An option's letter or its text is accepted. Case, whitespace, brackets around a letter, common units
and LaTeX notation are ignored. Decimals must agree to two places, and exact values exactly.
"""

import math
import re
from collections.abc import Sequence

# A longer answer is prose, and scores 0. The limit also bounds the run time of the patterns below.
_MAX_ANSWER_LENGTH = 300
_MAX_EXPRESSION_LENGTH = 200

_ANSWER_PHRASE = re.compile(r"the (?:final |correct )?answer (?:is|should be)\b:?", re.IGNORECASE)
_TRAILING_LETTER = re.compile(r"(?<! and)(?<! or)\s(?:\(([A-E])\)|([A-E]))\.?$")
_LETTER_LINE = re.compile(r"\(?([A-E])\)?\.?(?: \1)?")
# The official scorer prefers a letter or a number to a \boxed{} answer only in these three forms.
_LETTER_BEFORE_BOX = re.compile(r"(?:\(([A-E])\)(?: \1)?|([A-E]))\n")
_LETTER_AFTER_BOX = re.compile(r" (?:\(([A-E])\)|([A-E]))\.$")
_PLAIN_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_ANSWER_HEADING = re.compile(r"answer\*{0,2} ?:\*{0,2}|^[#*]+ ?final answer\**$", re.I | re.M)
_DISPLAY_MATH_START = re.compile(r"\A\s*(?:(?:\\\[|\$\$)\s*)?")
_LETTER_WITH_TEXT = re.compile(
    r"\W*(?:\(([A-E])\)|([A-E])[.:)])\s(?!.*\([A-E]\).).+", re.IGNORECASE | re.DOTALL
)
_LATEX_UNIT = re.compile(r"\\circ|\\mathrm|\d\s*\\text")
_EQUALS = re.compile(r"=|≈|\\approx")
_THOUSANDS = re.compile(r"-?\d{1,3}(?:,\d{3})+(?:\.\d+)?")
_NUMBER_SEQUENCE = re.compile(r"\d+(?:[-*]\d+){2,}")  # An ordering or dimensions, not arithmetic.
_UNIT = re.compile(
    r"(?<=[\d})i])(?:square|cubic|sq\.?)?"
    r"(?:units?|degrees?|(?:centi|kilo|milli)?met(?:er|re)s?|inch(?:es)?|feet|ft"
    r"|[cdkm]?m|km/h|m/s|ml|l|s|h|kg|g"
    r"|min(?:utes)?|hours?|seconds?|cents?|euros?|dollars?|lit(?:er|re)s?)(?:\^\{?[23]\}?)?$"
)
_STYLE_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox|boxed)\s*\{([^{}]*)\}")
_NORMALIZATION_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (
            r"(?<=[\d}])[\s~]*\\(?:text|mathrm)\s*\{[\s~]*[a-z][a-z/. ]*\}(?:\^\{?[23]\}?)?\$?\s*$",
            "",
        ),
        (r"(?<=\d) (\d+)/(\d+)$", r"\\frac{\1}{\2}"),
        (r"(?<=\d) +(?=\d{1,2}(?!\d))", ";"),  # "3 6" is two numbers, and "3 600" is one.
        (r"\x0crac", r"\\frac"),  # In one reference, the \f of \frac was parsed as a form feed.
        (_STYLE_COMMAND.pattern, r"\1"),
        (r"\{([a-z ]{3,})\}", r"\1"),
        (
            r"\\(?:(?:left|right|displaystyle)(?![a-z])|[!,;: ()\[\]])"
            r"|\^\{?\\circ\}?|\\?[%$]|[\s~°]|\*\*|\{\}",
            "",
        ),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\times|\\cdot|\u00d7", "*"),
        (r"\u2212", "-"),
        (r"π|(?<![a-z\\])pi(?![a-z])", r"\\pi"),
        (r"√|(?<![a-z\\])sqrt", r"\\sqrt"),
        (r"²", "^2"),
        (r"³", "^3"),
        (r"^:|\.+$", ""),
        (r"^[({]([a-e])[)}]$", r"\1"),
    ]
]
_TOKEN = re.compile(r"\d+\.?\d*|\.\d+|\\frac|\\sqrt|\\pi|.", re.ASCII | re.DOTALL)
_CLOSING_BRACKETS = {"(": ")", "{": "}", "[": "]"}


def compute_math_accuracy(response: str, references: Sequence[str], lenient: bool = False) -> float:
    """Return 0 or 1. For multiple choice, `references` is [letter, text] of the correct option.

    The official scorer, and so the published results, miss some correct answers. `lenient` accepts
    them: "(B) 12", an option with a LaTeX unit, and an answer in <answer> tags, after </think> or
    after "Final answer:".
    """
    if not lenient:
        return _score_answer(extract_final_answer(response), references, lenient)
    response = response.rpartition("</think>")[2]
    if "<answer>" in response:
        response = response.rpartition("<answer>")[2].partition("</answer>")[0]
    candidates = [extract_final_answer(response)]
    *before_heading, after_heading = _ANSWER_HEADING.split(response)
    if "boxed{" in response:
        # Also try the box if a trailing number overrode it, or if the question has no options.
        if len(references) == 1 or _PLAIN_NUMBER.fullmatch(candidates[0]):
            candidates.append(_extract_last_box(response))
    elif before_heading:
        first_line = _DISPLAY_MATH_START.sub("", after_heading).partition("\n")[0]
        candidates.append(extract_final_answer(first_line.strip("* ")))
    return max(_score_answer(answer, references, lenient) for answer in candidates)


def clean_response(raw: str) -> str:
    """Rewrite chat-style output that the official scorer misses: "Answer: (B) 12" becomes "B".

    The patterns were fitted to SmolVLM's responses on testmini.
    """
    text = re.sub(r"^answer:\s*", "", raw.strip(), flags=re.IGNORECASE)
    first_line = text.partition("\n")[0].strip()
    if "boxed{" in text or _ANSWER_PHRASE.search(text) or len(text) > _MAX_ANSWER_LENGTH:
        return text
    if match := _LETTER_WITH_TEXT.fullmatch(text):
        return (match[1] or match[2]).upper()
    return text if _parse_quantity(_normalize_latex(first_line)) is None else first_line


def extract_final_answer(response: str) -> str:
    r"""Return the first of these that applies.

    1. The last \boxed{}, unless a leading or trailing letter, or a trailing "is 12", overrides it.
    2. The rest of the sentence after "the (final, correct) answer is" or "should be".
    3. A letter from A to E, alone on the first line or at the end.
    4. A number after the last "is".
    5. The entire response.
    """
    response = response.strip()
    if "boxed{" in response:
        if match := _LETTER_BEFORE_BOX.match(response) or _LETTER_AFTER_BOX.search(response[-6:]):
            return match[1] or match[2]
        if _PLAIN_NUMBER.fullmatch(tail := response.rpartition("is ")[2].rstrip(".")):
            return tail
        return _extract_last_box(response)
    *before_phrase, after_phrase = _ANSWER_PHRASE.split(response)
    if before_phrase:
        return after_phrase.strip().partition("\n")[0].partition(". ")[0]
    if match := _LETTER_LINE.fullmatch(response.partition("\n")[0].strip()):
        return match[1]
    if match := _TRAILING_LETTER.search(response[-12:]):
        return match[1] or match[2]
    tail = response.rpartition("is ")[2]
    if len(tail) <= _MAX_ANSWER_LENGTH and _parse_quantity(_normalize_latex(tail)) is not None:
        return tail
    return response


def _score_answer(answer: str, references: Sequence[str], lenient: bool) -> float:
    if len(answer) > _MAX_ANSWER_LENGTH:
        return 0.0
    if len(references) > 1:
        if lenient and (match := _LETTER_WITH_TEXT.fullmatch(_STYLE_COMMAND.sub(r"\1 ", answer))):
            return float((match[1] or match[2]).upper() == references[0])
        # A lone letter always names an option, even if another option's text is that letter.
        if re.fullmatch("[a-e]", letter := _normalize_latex(answer)):
            return float(letter.upper() == references[0])
        if not lenient and _LATEX_UNIT.search(references[1]):
            references = references[:1]
    candidates = {_normalize_latex(answer), _normalize_latex(_EQUALS.split(answer)[-1])}
    targets = [_normalize_latex(_extract_last_box(reference)) for reference in references]
    return float(any(_is_equivalent(text, target) for text in candidates for target in targets))


def _extract_last_box(text: str) -> str:
    r"""Return the content of the last \boxed{}, or `text` if it has none."""
    if "boxed{" not in text:
        return text
    content, depth = text.rpartition("boxed{")[2], 1
    for index, character in enumerate(content[: _MAX_ANSWER_LENGTH + 1]):
        depth += (character == "{") - (character == "}")
        if not depth:
            return content[:index]
    return content


def _normalize_latex(text: str) -> str:
    text = text.lower()
    for pattern, replacement in _NORMALIZATION_RULES:
        text = pattern.sub(replacement, text)
    return text


def _is_equivalent(answer: str, reference: str) -> bool:
    """Compare two normalized answers as strings, and then as numbers."""
    if answer == reference:
        return bool(answer)
    value, expected = _parse_quantity(answer), _parse_quantity(reference)
    if value is None or expected is None or _NUMBER_SEQUENCE.fullmatch(reference):
        return False
    if "." in answer + reference:
        return round(value, 2) == round(expected, 2)
    return math.isclose(value, expected)  # Both are exact. Rounding would equate 1/300 and 1/900.


def _parse_quantity(normalized: str) -> float | None:
    """Evaluate a normalized answer, ignoring its unit and thousands separators."""
    text = _UNIT.sub("", normalized)
    return evaluate_expression(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)


def evaluate_expression(text: str) -> float | None:
    """Return the value of normalized LaTeX arithmetic, or None if it is invalid or not finite.

    `text` is model output, so it is parsed and never executed. Its length is limited and all
    values are floats, so the run time is bounded: 9^{9^{9^9}} overflows at once.
    """
    if len(text) > _MAX_EXPRESSION_LENGTH:
        return None
    parser = _ExpressionParser(_TOKEN.findall(text))
    try:
        value = parser.parse_sum()
    except (ValueError, ArithmeticError, IndexError, RecursionError):
        return None
    return None if parser.stack or not math.isfinite(value) else value


class _ExpressionParser:
    """A recursive-descent parser. Each `parse_*` method consumes tokens and returns their value."""

    def __init__(self, tokens: list[str]) -> None:
        self.stack = tokens[::-1]

    @property
    def next_token(self) -> str:
        return self.stack[-1] if self.stack else ""

    def parse_sum(self) -> float:
        value = self.parse_product()
        while self.next_token in ("+", "-"):
            value += self.parse_product()  # `parse_power` consumes the sign.
        return value

    def parse_product(self) -> float:
        value = self.parse_power()
        while self.next_token in ("*", "/", "(", "{", r"\frac", r"\sqrt", r"\pi"):
            operator = self.stack.pop() if self.next_token in ("*", "/") else "*"
            value = value / self.parse_power() if operator == "/" else value * self.parse_power()
        return value

    def parse_power(self) -> float:
        if self.next_token in ("+", "-"):
            return (-1 if self.stack.pop() == "-" else 1) * self.parse_power()
        base = self.parse_atom()
        if self.next_token == "^":
            self.stack.pop()
            return math.pow(base, self.parse_power())
        return base

    def parse_atom(self) -> float:
        token = self.stack.pop()
        if token in _CLOSING_BRACKETS:
            value = self.parse_sum()
            if self.stack.pop() != _CLOSING_BRACKETS[token]:
                raise ValueError("unbalanced brackets")
            return value
        if token == r"\frac":
            return self.parse_argument() / self.parse_argument()
        if token == r"\sqrt":
            degree = self.parse_atom() if self.next_token == "[" else 2
            return math.pow(self.parse_atom(), 1 / degree)
        if token == r"\pi":
            return math.pi
        if token.isdigit() and (fraction := self.parse_proper_fraction()):
            return float(token) + fraction
        return float(token)

    def parse_argument(self) -> float:
        r"""An argument without braces is a single digit: \frac12 is 1/2."""
        if not (token := self.next_token).isdigit():
            return self.parse_atom()
        if len(token) > 1:
            self.stack[-1:] = token[1:], token[0]
        return float(self.stack.pop())

    def parse_proper_fraction(self) -> float:
        r"""Parse the fraction of a mixed number such as 7\frac{1}{2}, or return 0 if none."""
        match = re.fullmatch(r"\\frac\{(\d+)\}\{(\d+)\}", "".join(self.stack[:-8:-1]))
        return self.parse_atom() if match and int(match[1]) < int(match[2]) else 0
