"""The options of `fusevqa predict`. This module stays light, so that `--help` starts quickly."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fusevqa.api.parsing import build_command_parser, parse_options
from fusevqa.data.options import LoadingOptions
from fusevqa.devices.options import SingleDeviceOptions

EXAMPLE = 'fusevqa predict starter photos/ --question "Is it raining?" --out answers.csv'


@dataclass(kw_only=True)
class PredictDataOptions(LoadingOptions):
    """`photos` and `columns` describe the input table. The other location options apply only to
    systems that read a training split: prior, question_only and few-shot systems."""


@dataclass(kw_only=True)
class PredictOptions:
    """Answer questions about many images, and write the answers to a CSV file."""

    words: list[str]
    question: str | list[str] | None = None
    choices: str | list[str] | None = None
    """Restrict the answers, as in gas,electric. A table's `choices` column takes precedence."""
    out: str = "answers.csv"
    """Output CSV file."""
    trainer: SingleDeviceOptions = field(default_factory=SingleDeviceOptions)
    data: PredictDataOptions = field(default_factory=PredictDataOptions)


def parse_predict_options(arguments: Sequence[str]) -> PredictOptions:
    parser = build_command_parser("predict", PredictOptions, EXAMPLE, skip={"words", "question"})
    parser.usage = "%(prog)s SYSTEM PHOTOS [options]"
    parser.add_argument(
        "words",
        nargs="*",
        metavar="SYSTEM PHOTOS",
        help="A system, as for `fusevqa ask`; and an image directory, or a table (CSV, TSV or "
        "JSON) with the columns photo, question and, optionally, choices.",
    )
    parser.add_argument(
        "--question",
        action="append",
        help="A question to ask about every image. Repeat the flag for several questions.",
    )
    return parse_options(parser, PredictOptions, arguments)[0]
