"""Escapes untrusted text for terminals, Markdown, LaTeX and CSV files."""

import re
import unicodedata

# Control characters, bidirectional overrides, and lone surrogates from invalid UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKDOWN_SPECIALS = re.compile(r"[\\`*_\[\]<>|&$~#!@]|:(?=\S)|(?<=www)\.|^[-+](?= )")
_GREEK_COMMANDS = {
    letter: command.title() if letter.isupper() else command
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
    for command in [unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")]
}
_LATEX_ESCAPES = str.maketrans(
    {char: rf"\{char}" for char in "&%$#_{}"}
    # Directly after a row's closing \\, LaTeX would parse these as its optional arguments.
    | {char: f"{{{char}}}" for char in "[]*"}
    # pdfLaTeX fails on a Greek letter in text mode, as in the system name "λ=0.1".
    | {letter: rf"$\{command}$" for letter, command in _GREEK_COMMANDS.items()}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)
_MINUS = re.compile(r"(?<!\S)-(?=[\d ])")
# Leading apostrophes match too, so that escaping is reversible for text that starts with one.
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_SIGNED_NUMBER = re.compile(r"[-+]([0-9]+\.?[0-9]*|\.[0-9]+)")


def escape_unprintable(text: str) -> str:
    r"""Replace characters that a terminal would interpret with escape sequences such as \x1b."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def to_single_line(text: str) -> str:
    """Collapse each run of whitespace and unprintable characters to a single space."""
    return " ".join(_UNPRINTABLE.sub(" ", text).split())


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIALS.sub(r"\\\g<0>", to_single_line(text))


def escape_latex(text: str) -> str:
    return _MINUS.sub("$-$", to_single_line(text).translate(_LATEX_ESCAPES))


def escape_csv_cell(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula (-5 is not one)."""
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


def unescape_csv_cell(cell: str) -> str:
    """Invert `escape_csv_cell`. A cell that also ends in an apostrophe is quoted, not escaped."""
    is_escaped = cell.startswith("'") and _FORMULA.match(cell) and not cell.endswith("'")
    return cell[1:] if is_escaped else cell
