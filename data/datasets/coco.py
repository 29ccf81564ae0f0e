"""Locates COCO images, extracted or zipped, under their 2014 or 2017 file names."""

import re
from collections.abc import Collection
from itertools import product
from pathlib import Path

from fusevqa.data.images import ImageRef
from fusevqa.data.io.discovery import list_members, require_unique_location
from fusevqa.files import iter_search_levels

ZIP_SHA256 = {
    "train2014": "ede4087e640bddba550e090eae701092534b554b42b05ac33f0300b984b31775",
    "val2014": "fe9be816052049c34717e077d9e34aa60814a55679f804cd043e3cbee3b9fde0",
    "test2015": "1a2aa896b81140a850a78fa8bff07d455698d2abf364ff05721763458a8101ca",
}
_FILE_NAME_2017 = re.compile(r"(?:.*/)?(\d{12})\.jpg", re.IGNORECASE)


def get_file_name(coco_split: str, image_id: str) -> str:
    return f"COCO_{coco_split}_{image_id:0>12}.jpg"


def find_images(
    root: Path, coco_split: str, image_ids: Collection[str] | None
) -> dict[str, ImageRef]:
    """Return the images that exist among `image_ids`, by id.

    With `image_ids=None`, return those of the first container that has any. The precedence is 2014
    names over 2017 names, then shallow paths over deep ones, then directories over zip files.
    """
    file_name_2014 = re.compile(rf"(?:.*/)?coco_{coco_split}_(\d{{12}})\.(?:jpe?g|png)", re.I)
    # The 2017 release has the same images and ids, in different splits.
    splits_2017 = ["test2017"] if coco_split == "test2015" else ["train2017", "val2017"]
    images: dict[str, ImageRef] = {}
    missing_ids = set(image_ids or ())
    for splits, pattern in (([coco_split], file_name_2014), (splits_2017, _FILE_NAME_2017)):
        for level in iter_search_levels(root, "--data.photos"):
            for split, suffix in product(splits, ("", ".zip")):
                containers = [
                    Path(listing[split + suffix].path)
                    for listing in level.values()
                    if split + suffix in listing
                ]
                if split == coco_split and not suffix:
                    containers += level  # A 2014 name includes its split, so search any directory.
                id_filter = None if image_ids is None else missing_ids
                by_container = {
                    container: matches
                    for container in containers
                    if (matches := _list_images(container, pattern, id_filter))
                }
                require_unique_location(by_container, f"the {split} images", "--data.photos")
                for matches in by_container.values():
                    images |= matches
                    missing_ids -= matches.keys()
                if images and not missing_ids:
                    return images
    return images


def _list_images(
    container: Path, pattern: re.Pattern[str], id_filter: set[str] | None
) -> dict[str, ImageRef]:
    matches = filter(None, map(pattern.fullmatch, list_members(container)))
    member_by_id = {str(int(match[1])): match[0] for match in matches}
    return {
        image_id: ImageRef(str(container), member)
        for image_id, member in member_by_id.items()
        if id_filter is None or image_id in id_filter
    }
