"""List a dataset's Parquet files on the Hugging Face hub, and download only those of one split."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError
from rich.filesize import decimal

from fusevqa.console import log_info
from fusevqa.data.io.splits import PARQUET_SUFFIX, TableFile, TableSource
from fusevqa.errors import InputError, summarize_error


class HubTableSource(TableSource):
    """The Parquet files of the dataset `name`, which is `owner/repo` or `owner/repo/subset`.

    Files are downloaded to `local_dir`, or by default to the hub cache.
    """

    empty_hint = (
        "It is not a local directory, and has no Parquet files on the hub. For other table "
        "formats, download it with `hf download --repo-type dataset`, and read that directory with "
        "--data.name custom."
    )

    def __init__(
        self,
        name: str,
        subset: str | None = None,
        split_flag: str | None = None,
        local_dir: Path | None = None,
    ) -> None:
        parts = Path(name).parts
        super().__init__(Path(*parts[:2]), subset, split_flag)
        self.local_dir = local_dir
        with self._wrap_hub_errors():
            file_names = self._list_repo_files()
        self.paths = [self.root / file for file in file_names if file.endswith(PARQUET_SUFFIX)]
        self.selected_paths = [path for path in self.paths if path.is_relative_to(name)]
        if not self.selected_paths:  # The suffix of `name` is no directory, so match it by words.
            self.selected_paths, self.subset = self.paths, subset or "/".join(parts[2:])

    def iter_levels(self) -> Iterator[list[Path]]:
        yield self.selected_paths

    def list_sibling_files(self, subset: Path) -> list[Path]:
        return self.paths

    def fetch_files(self, files: Sequence[TableFile]) -> list[Path]:
        file_names = [file.path.relative_to(self.root).as_posix() for file in files]
        download_file: Callable[..., Any] = partial(
            hf_hub_download, str(self.root), repo_type="dataset", local_dir=self.local_dir
        )
        with self._wrap_hub_errors():
            if not constants.HF_HUB_OFFLINE:
                dry_runs = [download_file(name, dry_run=True) for name in file_names]
                if sizes := [info.file_size or 0 for info in dry_runs if info.will_download]:
                    log_info(
                        f"Downloading {decimal(sum(sizes))} of {files[0].subset}, split "
                        f"{files[0].split}, to {self.local_dir or constants.HF_HUB_CACHE}"
                    )
            return [Path(download_file(name)) for name in file_names]

    def _list_repo_files(self) -> list[str]:
        repo_id = str(self.root)
        if not constants.HF_HUB_OFFLINE:
            return HfApi().list_repo_files(repo_id, repo_type="dataset")
        snapshot = Path(snapshot_download(repo_id, repo_type="dataset", local_files_only=True))
        paths = snapshot.rglob(f"*{PARQUET_SUFFIX}")
        return [path.relative_to(snapshot).as_posix() for path in paths]

    @contextmanager
    def _wrap_hub_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hub client's errors have no common base class.
            reject_gated_repository(error, str(self.root), "dataset")
            raise InputError(
                f"{self.root} is not a local directory, and the hub request failed: "
                f"{summarize_error(error)}. Check the spelling. For a private dataset, run `hf "
                "auth login`. Without a network, set HF_HUB_OFFLINE=1 to use cached files."
            ) from error


def reject_gated_repository(error: Exception, repo_id: str, repo_type: str = "model") -> None:
    """Raise `InputError` if `error` or its cause is a `GatedRepoError`."""
    if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
        path = f"datasets/{repo_id}" if repo_type == "dataset" else repo_id
        raise InputError(
            f"{repo_id} is gated. Accept its terms at https://huggingface.co/{path}, then run "
            "`hf auth login`."
        ) from error
