"""`fusevqa download`: downloads the missing question files and images of a benchmark."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from fusevqa.api.parsing import build_command_parser, parse_options
from fusevqa.console import log_info
from fusevqa.data.options import DataLocation
from fusevqa.errors import InputError
from fusevqa.files import ensure_writable_directory

if TYPE_CHECKING:
    from fusevqa.data.datasets.benchmark import Benchmark

_EXAMPLE = "fusevqa download --data.root DIR"
_WRITE_HINT = "Choose a writable directory."
_BENCHMARK_NAMES = ("vqav2", "okvqa", "gqa", "daquar", "vqa_rad", "math_vision")

RemoteFile = tuple[str, Path, str | None]
"""A URL, its destination, and its SHA-256 if known."""


@dataclass(kw_only=True)
class DownloadOptions:
    """Download a benchmark's missing files. Archives are read in place, without extraction."""

    split: str | None = None
    """The split to download. null means the first two, such as train and val."""
    yes: bool = False
    vqa_url: str = "https://s3.amazonaws.com/cvmlp/vqa/mscoco/vqa"
    """Base URL of VQAv2's questions and annotations."""
    okvqa_url: str = "https://okvqa.allenai.org/static/data"
    """Base URL of OK-VQA's questions and annotations."""
    coco_url: str = "http://images.cocodataset.org/zips"
    """Base URL of the COCO images, for VQAv2 and OK-VQA."""
    gqa_url: str = "https://downloads.cs.stanford.edu/nlp/data/gqa"
    """Base URL of GQA's questions and images."""
    daquar_url: str = "https://datasets.d2.mpi-inf.mpg.de/mateusz14visual-turing"
    """Base URL of DAQUAR's questions and images."""
    vqa_rad_url: str = "https://osf.io/download/6qdas/"
    """URL of VQA-RAD's question file."""
    vqa_rad_photos_url: str = "https://files.osf.io/v1/resources/89kps/providers/osfstorage/5b21453986d8510011c277bc/?zip="
    """URL of a zip archive of VQA-RAD's images."""
    math_vision_id: str = "MathLLMs/MathVision"
    """MATH-Vision's dataset id on the Hugging Face hub."""
    checksums: bool = True
    """Verify COCO's zip archives against the official SHA-256. If false, verify only their CRCs."""
    data: DataLocation = field(default_factory=DataLocation)

    def __post_init__(self) -> None:
        if self.data.root is None:
            raise InputError("No destination directory is set. Pass --data.root DIR.")


def run_download_command(args: Sequence[str]) -> None:
    parser = build_command_parser("download", DownloadOptions, _EXAMPLE, skip={"yes"})
    parser.add_argument("--yes", action="store_true", help="Skip the confirmation prompt.")
    options, _ = parse_options(parser, DownloadOptions, args)
    from fusevqa.data.datasets.registry import open_benchmark
    from fusevqa.data.io import parquet

    benchmark = open_benchmark(options.data, "--split")
    if benchmark.name not in _BENCHMARK_NAMES:
        names = ", ".join(_BENCHMARK_NAMES)
        raise InputError(f"{benchmark.name} has no files to download. Set --data.name to {names}.")
    requested_split = benchmark.resolve_split_name(options.split)
    splits = [requested_split] if options.split else list(benchmark.splits[:2])
    if benchmark.name == "math_vision":
        directory = ensure_writable_directory(benchmark.root, _WRITE_HINT)
        for split in splits:
            parquet.download_split(options.math_vision_id, split, directory)
    else:
        _download_missing_files(benchmark, splits, options)
    log_info(f"All files are present. Use them with {benchmark.cli_flags}")


def _download_missing_files(
    benchmark: "Benchmark", splits: Sequence[str], options: DownloadOptions
) -> None:
    from fusevqa.data.io.download import Download, plan_downloads

    # Repeat, because the required images are known only after the question files are downloaded.
    while files := dict.fromkeys(
        file for split in splits for file in _find_missing_files(benchmark, split, options)
    ):
        for _, path, _ in files:
            if path.exists():
                raise InputError(f"{path} lacks some images. Move it away, and download it again.")
            ensure_writable_directory(path.parent, _WRITE_HINT)
        downloads = [Download(*file) for file in files]
        sizes = plan_downloads(downloads)
        should_prompt = sys.stdin.isatty() and not options.yes
        if should_prompt and input("Download? [Y/n] ").strip().lower() not in ("", "y", "yes"):
            sys.exit("Download canceled.")
        for download, size in zip(downloads, sizes, strict=True):
            download.fetch(size)


def _find_missing_files(
    benchmark: "Benchmark", split: str, options: DownloadOptions
) -> Iterator[RemoteFile]:
    from fusevqa.data.datasets import coco, daquar, gqa, vqa_rad, vqav2

    root, image_root = benchmark.root, benchmark.image_root
    question_names: Sequence[str]
    if isinstance(benchmark, vqav2.VQAv2):  # Also OK-VQA.
        base_url = options.vqa_url if benchmark.name == "vqav2" else options.okvqa_url
        missing = [
            file for file in benchmark.get_official_files(split) if not _has_file(root, file)
        ]
        yield from (_join_url(base_url, root / file.zip) for file in missing)
        coco_split = vqav2.get_coco_split(split)
        # Until the questions are present, one image on disk is enough to defer the image download.
        image_ids = None if missing else set(benchmark.read_questions(split)["photo_id"])
        images = coco.find_images(image_root, coco_split, image_ids) if image_root.exists() else {}
        if len(images) < (len(image_ids) if image_ids else 1):
            sha256 = coco.ZIP_SHA256[coco_split] if options.checksums else None
            yield _join_url(options.coco_url, image_root / f"{coco_split}.zip", sha256)
        return
    if benchmark.name == "gqa":
        question_names = gqa.get_question_file_names(split)
        question_file = _join_url(options.gqa_url, root / gqa.QUESTIONS_ZIP)
        image_file = _join_url(options.gqa_url, image_root / gqa.IMAGES_ZIP)
    elif benchmark.name == "daquar":
        question_names = [daquar.get_question_file_name(split)]
        question_file = _join_url(options.daquar_url, root / question_names[0])
        image_file = _join_url(options.daquar_url, image_root / f"{daquar.IMAGE_DIRECTORY}.tar")
    else:
        question_names = vqa_rad.get_question_file_names(split)
        question_file = options.vqa_rad_url, root / vqa_rad.PUBLIC_FILE, None
        image_file = options.vqa_rad_photos_url, image_root / f"{vqa_rad.IMAGE_DIRECTORY}.zip", None
    if not _has_file(root, question_names):
        yield question_file
    elif not _has_all_images(benchmark, split):
        yield image_file


def _join_url(base_url: str, destination: Path, sha256: str | None = None) -> RemoteFile:
    return f"{base_url.rstrip('/')}/{destination.name}", destination, sha256


def _has_file(root: Path, candidate_names: Sequence[str]) -> bool:
    from fusevqa.data.io.discovery import find_file

    return root.exists() and find_file(root, candidate_names) is not None


def _has_all_images(benchmark: "Benchmark", split: str) -> bool:
    image_ids = list(set(benchmark.read_questions(split)["photo_id"]))
    try:
        benchmark.find_photos(split, image_ids)
    except InputError:
        return False
    return True
