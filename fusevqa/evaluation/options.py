"""The options of `eval.py`. Each field is both a YAML key and a command-line flag."""

from dataclasses import dataclass, field

from fusevqa.data.metrics.published import PublishedResults
from fusevqa.data.options import EvalDataOptions
from fusevqa.devices.options import DeviceOptions
from fusevqa.errors import require_flag_in_range


@dataclass(kw_only=True)
class EvalOptions:
    """Evaluate and compare systems on the same questions."""

    systems: list[str]
    limit: int | None = None
    """Score a seeded sample of this many questions, the same for every system."""
    seed: int = 0
    """Random seed for sampling, bootstrap intervals and image shuffling."""
    answer_key: str | None = None
    """Key of the model's answer in a predictions file. Separate several keys with commas."""
    wups: bool | None = None
    """Also compute WUPS at 0.9 and 0.0, which requires WordNet. null enables it for DAQUAR only."""
    gallery: int = 400
    """Maximum number of images in the report's gallery. 0 omits all images and questions."""
    out: str = "results"
    """Output directory. A previous evaluation in it is moved to earlier/."""
    trainer: DeviceOptions = field(default_factory=DeviceOptions)
    data: EvalDataOptions = field(default_factory=EvalDataOptions)

    def __post_init__(self) -> None:
        require_flag_in_range("limit", self.limit, 1)
        require_flag_in_range("gallery", self.gallery, 0, 2000)
        require_flag_in_range("seed", self.seed, 0)

    def get_published_figures(self, default: PublishedResults | None, /) -> PublishedResults | None:
        """Return the published scores to show with the results. `default` is the benchmark's."""
        return default
