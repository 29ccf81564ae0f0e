"""Locate a dataset's files and images in directories and archives.

Benchmarks look files up by their published names (`find_file`, `find_images`). Tables refer to
images by path or id (`resolve_image_paths`). Two equally good matches are always an error.
"""

import os
import posixpath
import re
import tarfile
import unicodedata
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

from fusevqa.console import log_info
from fusevqa.data.images import ImageRef, get_tar_index, open_zip
from fusevqa.data.io.splits import is_split_alias, is_standard_split, split_words
from fusevqa.errors import InputError, MissingImagesError, format_truncated_list, summarize_error
from fusevqa.files import DirectoryIndex, iter_search_levels, list_entries

IMAGE_FILE_NAME = re.compile(
    r"(.+)\.(?:jpe?g|jpe|jfif|png|webp|gif|bmp|tiff?|avif|jp2|j2k|jpx|p[bgpn]m"
    r"|tga|ico|pcx|qoi|psd|sgi|ras|dds)",
    re.DOTALL,
)
_NUMERIC_STEM = re.compile(r"(?:coco_[a-z]+\d{4}_)?0*(\d+)")

_PathParts = tuple[str, ...]


class _PathMatch(NamedTuple):
    path: str
    """The path or id in the table."""
    image: ImageRef
    base: _PathParts
    """The directory relative to which `path` resolves to `image`."""


def require_unique_location(locations: Collection[Path], description: str, flag: str) -> None:
    """Raise if `locations` are distinct. Copies may differ, as resized images do."""
    if len({location.resolve() for location in locations}) > 1:
        raise InputError(
            f"Found {description} in more than one location: {format_truncated_list(locations)}. "
            f"Set {flag} to a directory that contains only one of them."
        )


def list_members(container: Path) -> list[str]:
    """Return the entry names of a directory, a zip file or a tar file."""
    suffix = container.suffix.lower()
    if suffix not in (".zip", ".tar") or container.is_dir():
        return [entry.name for entry in list_entries(container)]
    try:
        if suffix == ".zip":
            return open_zip(str(container)).namelist()
        return list(get_tar_index(str(container)))
    except (zipfile.BadZipFile, tarfile.TarError, OSError) as error:
        raise InputError(
            f"{container} is a corrupt or truncated {suffix[1:]} file: {summarize_error(error)}. "
            "Replace it with a complete copy. If it came from `fusevqa download`, delete it and "
            "repeat that command."
        ) from error


def find_file(root: Path, names: Sequence[str]) -> Path | None:
    """Return the shallowest file with one of `names`. At equal depth, the earlier name wins."""
    for level in iter_search_levels(root, "--data.root"):
        for name in names:
            paths = _get_paths_named(level, name)
            require_unique_location(paths, name, "--data.root")
            if paths and not paths[0].is_dir():
                return paths[0]
    return None


def find_zip_containing(root: Path, name: str) -> Path | None:
    """Return the shallowest zip file that has a member with the lowercase file name `name`."""
    for level in iter_search_levels(root, "--data.root"):
        for archive in _list_zip_files(level):
            if any(PurePosixPath(member).name.lower() == name for member in list_members(archive)):
                return archive
    return None


def find_images(
    roots: Sequence[Path], names: Sequence[str], fetch_command: str, directory_name: str = "images"
) -> list[ImageRef]:
    """Return the image for each file name in `names`.

    Each depth under a root is searched in this order: the root itself and directories named
    `images` or `directory_name`, archives with those names, and then other zip files.
    """
    image_by_name: dict[str, ImageRef] = {}
    missing = {name.lower() for name in names}
    directory_names = {"images", directory_name.lower()}
    for root in dict.fromkeys(roots):
        for level in iter_search_levels(root, "--data.photos"):
            directories = [
                path for path in level if path == root or path.name.lower() in directory_names
            ]
            zip_files = _list_zip_files(level)
            named_archives = [path for path in zip_files if path.stem.lower() in directory_names]
            named_archives += _get_paths_named(level, f"{directory_name}.tar")
            other_archives = [path for path in zip_files if path not in named_archives]
            for containers in (directories, named_archives, other_archives):
                images_by_container = {
                    container: images
                    for container in containers
                    if (images := _find_container_images(container, missing, directory_names))
                }
                # A name such as 4.jpg does not identify its benchmark.
                require_unique_location(images_by_container, "these images", "--data.photos")
                for images in images_by_container.values():
                    image_by_name |= images
                    missing -= images.keys()
                if not missing:
                    return [image_by_name[name.lower()] for name in names]
    raise MissingImagesError(
        f"{len(missing):,} of {len(names):,} images are missing from {roots[-1]}: "
        f"{format_truncated_list(sorted(missing))}. Set --data.photos to the location of "
        f"{directory_name}/ or its archive, or download them with {fetch_command}.",
        [name.lower() in missing for name in names],
    )


def _find_container_images(
    container: Path, names: set[str], directory_names: set[str]
) -> dict[str, ImageRef]:
    """Find `names` at the top level of `container`, or directly in one of `directory_names`."""
    images = {}
    for member in list_members(container):
        *parents, name = member.lower().split("/")
        if name in names and (not parents or parents[-1] in directory_names):
            images[name] = ImageRef(str(container), member)
    return images


def _get_paths_named(level: dict[Path, DirectoryIndex], name: str) -> list[Path]:
    key = name.lower()
    return [Path(entries[key].path) for entries in level.values() if key in entries]


def _list_zip_files(level: dict[Path, DirectoryIndex]) -> list[Path]:
    return sorted(
        Path(entry.path)
        for entries in level.values()
        for name, entry in entries.items()
        if name.endswith(".zip") and not name.startswith(".")
    )


def resolve_image_paths(
    paths: Collection[str], base_directory: Path, search_root: Path, split: str
) -> dict[str, ImageRef]:
    """Return the image for each of a table's `paths` that has one.

    Paths are relative to `base_directory`. Only if none resolves there are the directories under
    `search_root` tried, and then its zip files. This prevents a missing image from being replaced
    by, for example, a thumbnail with the same name.
    """
    images = {
        path: ImageRef(str(base_directory), path)
        for path in paths
        if posixpath.isfile(base_directory / path)
    }
    if not (unresolved := [path for path in paths if path not in images]):
        return images
    directories = {(base_directory / path).parent for path in unresolved}
    if search_root.is_dir():
        directories.update(*iter_search_levels(search_root, "--data.photos"))
    base_parts = _normalize_path(base_directory.absolute())
    root_depth = len(_normalize_path(search_root.absolute()))
    for files in (
        _iter_directory_files(directories),
        # If some paths resolved to plain files, a corrupt zip file is not why others are missing.
        _iter_zip_members(directories, search_root, skip_corrupt=bool(images)),
    ):
        matches = list(_match_path_suffixes(files, unresolved, base_directory))
        selected = [match for match in matches if match.base in (base_parts, ())]
        if not (selected or images):
            selected = _select_split_matches(matches, split, root_depth)
            if locations := sorted({posixpath.dirname(str(match.image)) for match in selected}):
                log_info(f"Reading the images of {split} from {format_truncated_list(locations)}.")
        if selected:
            return images | _require_unique_matches(selected)
    return images


def resolve_in_image_root(
    paths: Collection[str], image_root: Path, split: str
) -> dict[str, ImageRef]:
    """Like `resolve_image_paths` for `--data.photos`, which also rebases absolute paths.

    An absolute path resolves to its longest suffix that exists under `image_root`, unless another
    path resolves to the same file.
    """
    images = resolve_image_paths(paths, image_root, image_root, split)
    paths_by_suffix = defaultdict(list)
    for path in paths:
        if path not in images and _is_absolute(path):
            # Label Studio writes a local file as /data/local-files/?d=images/1.jpg.
            for separator in re.finditer("[/=]+", path):
                if posixpath.isfile(image_root / (suffix := path[separator.end() :])):
                    paths_by_suffix[suffix].append(path)
                    break
    return images | {
        matching_paths[0]: ImageRef(str(image_root), suffix)
        for suffix, matching_paths in paths_by_suffix.items()
        if len(matching_paths) == 1
    }


def get_missing_image_hint(path: str) -> str:
    if _is_absolute(path):
        return "Fix those paths, or set --data.photos to the directory that now contains the files."
    return "Fix those paths, or set --data.photos to the directory that they are relative to."


def _is_absolute(path: str) -> bool:
    """Handles POSIX paths, Windows paths, and URLs whose `//` was normalized to `/`."""
    return bool(PureWindowsPath(path).anchor) or path.startswith("~/") or ":/" in path


def _normalize_path(path: str | Path) -> _PathParts:
    """Return lowercase NFC components without `.zip`, so that a zip file equals a directory."""
    normalized = unicodedata.normalize("NFC", posixpath.normpath(path)).lower()
    return tuple(part.removesuffix(".zip") for part in normalized.split("/"))


def _iter_directory_files(directories: Iterable[Path]) -> Iterator[tuple[ImageRef, str]]:
    """Yield each file with its absolute path."""
    for directory in directories:
        absolute_path = directory.absolute()
        # A table's path may contain a NUL byte, which raises ValueError.
        with suppress(OSError, ValueError), os.scandir(directory) as entries:
            for entry in entries:
                if not entry.is_dir():
                    yield ImageRef(str(directory), entry.name), f"{absolute_path}/{entry.name}"


def _iter_zip_members(
    directories: Iterable[Path], search_root: Path, *, skip_corrupt: bool
) -> Iterator[tuple[ImageRef, str]]:
    """Yield each zipped file with its absolute path. `search_root` may be inside a zip file."""
    candidates = [search_root, *search_root.parents]
    candidates += (path for directory in directories for path in directory.glob("[!.]*.*"))
    root_parts = _normalize_path(search_root.absolute())
    for archive in {path for path in candidates if path.suffix.lower() == ".zip"}:
        if not archive.is_file() or (skip_corrupt and not zipfile.is_zipfile(archive)):
            continue
        for member in list_members(archive):
            name = member.replace("\\", "/")
            with suppress(UnicodeError):  # macOS writes UTF-8 names without the zip UTF-8 flag.
                name = name.encode("cp437").decode()
            path = f"{archive.absolute()}/{name}"
            if not name.endswith("/") and _normalize_path(path)[: len(root_parts)] == root_parts:
                yield ImageRef(str(archive), member), path


def _match_path_suffixes(
    files: Iterable[tuple[ImageRef, str]], paths: Iterable[str], base_directory: Path
) -> Iterator[_PathMatch]:
    """Yield a match for each file whose absolute path ends with one of `paths`."""
    paths_by_parts = defaultdict(list)
    for path in paths:
        anchored_path = base_directory.absolute() / path if path.startswith("../") else path
        paths_by_parts[_normalize_path(anchored_path)].append(path)
    lengths = set(map(len, paths_by_parts))
    for image, absolute_path in files:
        *parents, file_name = _normalize_path(absolute_path)
        for alias in _get_file_name_aliases(file_name):
            parts = (*parents, alias)
            for length in lengths & set(range(len(parts) + 1)):
                for path in paths_by_parts.get(parts[-length:], ()):
                    yield _PathMatch(path, image, parts[:-length])


def _get_file_name_aliases(file_name: str) -> set[str]:
    """A table may refer to 000042.jpg by that name, as 000042, or as 42."""
    aliases = {file_name}
    if name_match := IMAGE_FILE_NAME.fullmatch(file_name):
        aliases.add(name_match[1])
        if number_match := _NUMERIC_STEM.fullmatch(name_match[1]):
            aliases.add(number_match[1])
    return aliases


def _select_split_matches(
    matches: list[_PathMatch], split: str, root_depth: int
) -> list[_PathMatch]:
    """For the split val, prefer val/1.jpg to images/1.jpg, and never select train/1.jpg."""
    split_bases, neutral_bases = set(), set()
    for base in {match.base for match in matches}:
        names = [name for part in base[root_depth:] for name in (part, *split_words(part))]
        if any(is_split_alias(name, split) for name in names):
            split_bases.add(base)
        elif not any(map(is_standard_split, names)):
            neutral_bases.add(base)
    return [match for match in matches if match.base in (split_bases or neutral_bases)]


def _require_unique_matches(matches: Iterable[_PathMatch]) -> dict[str, ImageRef]:
    """Return one image per path. An exact file name or stem breaks a tie; other ties raise."""
    candidates_by_path = defaultdict(list)
    for match in matches:
        candidates_by_path[match.path].append(match.image)
    images = {}
    for path, candidates in candidates_by_path.items():
        if len(candidates) > 1:
            exact_matches = [
                image
                for image in candidates
                if posixpath.basename(path) in (Path(image.member).name, Path(image.member).stem)
            ]
            candidates = sorted(exact_matches or candidates)
            locations = [Path(str(image)) for image in candidates]
            require_unique_location(locations, path, "--data.photos")
        images[path] = candidates[0]
    return images
