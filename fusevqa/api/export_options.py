"""The options of `fusevqa export`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fusevqa.api.parsing import build_command_parser, parse_options
from fusevqa.data.options import LoadingOptions
from fusevqa.devices.options import SingleDeviceOptions
from fusevqa.errors import InputError, require_flag_in_range

EXAMPLE = "fusevqa export checkpoints/mine shared-model --light true"
MIN_CALIBRATION_QUESTIONS = 20


@dataclass(kw_only=True)
class CalibrationData(LoadingOptions):
    """The dataset for --calibrate_on."""


@dataclass(kw_only=True)
class ExportOptions:
    """Export a trained model to a directory that can be shared."""

    paths: list[str]
    light: bool = False
    """Omit the frozen backbones that are on the hub. Loading then downloads them."""
    half: bool = False
    """Store weight matrices in fp16, which halves the size."""
    include_training_answers: bool = False
    """Publish the answers, and any image embeddings, that the model stores from your own data."""
    overwrite: bool = False
    """Replace a different exported model in OUT."""
    calibrate_on: str | None = None
    """Calibrate the model's confidences on this labeled split, such as val. Questions about
    training images are excluded."""
    limit: int | None = 5000
    """The maximum number of calibration questions."""
    data: CalibrationData = field(default_factory=CalibrationData)
    trainer: SingleDeviceOptions = field(default_factory=SingleDeviceOptions)

    def __post_init__(self) -> None:
        require_flag_in_range("limit", self.limit, MIN_CALIBRATION_QUESTIONS)
        if self.data != CalibrationData() and not self.calibrate_on:
            raise InputError(
                "The data options are used only for calibration. Add --calibrate_on val."
            )


def parse_export_options(arguments: Sequence[str]) -> ExportOptions:
    parser = build_command_parser("export", ExportOptions, EXAMPLE, skip={"paths"})
    parser.usage = "%(prog)s MODEL OUT [options]"
    help_text = (
        "MODEL is a run directory (for its best weights), a checkpoint or an exported model. OUT "
        "is the output directory."
    )
    parser.add_argument("paths", nargs="*", metavar="MODEL OUT", help=help_text)
    return parse_options(parser, ExportOptions, arguments)[0]
