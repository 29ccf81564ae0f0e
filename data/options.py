"""The `--data.*` options. Attribute docstrings are the `--help` text."""

from dataclasses import dataclass, field
from typing import Literal

from fusevqa.data.corruptions.conditions import Condition, parse_conditions
from fusevqa.errors import require_flag_in_range

VAL_SPLIT_NAMES = ("val", "validation", "valid")
DEFAULT_BATCH_SIZE = 128
ROW_NUMBER = "row_number"  # A virtual id column, which numbers the rows from 1.


@dataclass(kw_only=True)
class Columns:
    """Column names for custom and hub data. Common names are detected automatically."""

    image: str | None = None
    """Column with the image, its path or its id."""
    question: str | None = None
    """Column with the question."""
    answers: str | None = None
    """Column with the answer or a list of answers. For several: answer,other or answer_*."""
    question_id: str | None = None
    """Column with a unique id. row_number numbers the questions from 1."""
    answer_type: str | None = None
    """Column to group the scores by."""
    question_type: str | None = None
    """Second column to group the scores by."""


@dataclass(kw_only=True)
class DataLocation:
    """The dataset, and the location of its questions and images."""

    name: str | None = "vqav2"
    """vqav2, okvqa, gqa, daquar, vqa_rad, math_vision, easy_vqa, hub, or custom for your own files.
    null means vqav2 if --data.root is set, else easy_vqa."""
    root: str | None = None
    """Directory with the dataset's files, zipped or extracted. For hub, also a dataset id."""
    photos: str | None = None
    """Directory with the images, if they are not under --data.root."""
    subset: str | None = None
    """For custom and hub data: the name of a subset, or words from it, such as balanced."""
    columns: Columns = field(default_factory=Columns)
    train_split: str = "train"
    """Split to train on. Join several with +, as in train+val."""
    metric: Literal["exact_match", "vqa"] | None = None
    """For custom and hub data: exact_match if each reference is an accepted answer, and vqa if they
    are annotators' votes. null means vqa, and is an error if references rarely repeat."""


@dataclass(kw_only=True)
class LoadingOptions(DataLocation):
    batch_size: int | None = None
    """Maximum number of questions per batch. null selects it for the system and the device."""
    num_workers: int | None = None
    """Number of image-decoding processes. null means 0 on a CPU, and up to 16 with a GPU."""

    def __post_init__(self) -> None:
        require_flag_in_range("data.batch_size", self.batch_size, 1)
        require_flag_in_range("data.num_workers", self.num_workers, 0)


@dataclass(kw_only=True)
class DataOptions(LoadingOptions):
    corruptions: str | list[str] | None = None
    """all, or a list such as noise,glass_blur. Evaluation scores each in addition to the clean
    images. Training applies one of them, or none, to each image at random."""
    severities: str | int | list[int] = "1,2,3,4,5"
    """Severities at which to apply the corruptions."""

    def __post_init__(self) -> None:
        self.get_conditions()  # Validates `corruptions` and `severities`.
        super().__post_init__()

    def get_conditions(self) -> list[Condition]:
        return parse_conditions(self.corruptions, self.severities)


@dataclass(kw_only=True)
class EvalDataOptions(DataOptions):
    """The data to evaluate on."""

    batch_size: int | None = None
    """Maximum number of questions per batch. null means 128, or more for a fusion model on a
    GPU."""
    split: str | None = None
    """Split to evaluate. null means val, or the standard split of a benchmark that has no val."""
    held_out_photos: int | Literal["auto"] | None = None
    """Evaluate on the training images that a run held out with this same option. They come from
    --data.split if it is set, else from --data.train_split."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_flag_in_range("data.held_out_photos", self.held_out_photos, 1)
