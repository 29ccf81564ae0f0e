"""Corruption names and severities, and the parser of `--data.corruptions`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fusevqa.errors import InputError

CORRUPTION_FAMILIES = {
    "noise": ("shot_noise", "gaussian_noise", "impulse_noise", "speckle_noise"),
    "blur": ("defocus_blur", "zoom_blur", "glass_blur"),
    "attribute": ("brightness", "contrast", "saturation"),
    "physical": ("elastic", "spatter"),
    "digital": ("pixelate", "jpeg"),
}
CORRUPTIONS = tuple(name for family in CORRUPTION_FAMILIES.values() for name in family)
SEVERITIES = (1, 2, 3, 4, 5)
_CORRUPTIONS_BY_ALIAS = {
    "all": CORRUPTIONS,
    **CORRUPTION_FAMILIES,
    **{name: (name,) for name in CORRUPTIONS},
    # ImageNet-C's own names, where they differ.
    "saturate": ("saturation",),
    "elastic_transform": ("elastic",),
    "jpeg_compression": ("jpeg",),
}


class Condition(NamedTuple):
    """One corruption at one severity."""

    corruption: str
    severity: int

    def __str__(self) -> str:
        return f"{self.corruption}-{self.severity}"


def parse_conditions(
    corruptions: Sequence[str] | None, severities: Sequence[int] | str | int
) -> list[Condition]:
    """Return the product of two lists or comma-separated strings, in the order of `CORRUPTIONS`."""
    if not corruptions:
        return []
    aliases, severity_strings = (
        re.findall(r"[\w.-]+", str(option).lower()) for option in (corruptions, severities)
    )
    if unknown := [name for name in aliases or [corruptions] if name not in _CORRUPTIONS_BY_ALIAS]:
        raise InputError(
            f"Unknown corruption {unknown[0]}. Set --data.corruptions to all, or to a subset of "
            f"{', '.join([*CORRUPTION_FAMILIES, *CORRUPTIONS])}."
        )
    if not severity_strings or not set(severity_strings) <= set(map(str, SEVERITIES)):
        raise InputError(f"Set --data.severities to a subset of 1,2,3,4,5, not {severities}.")
    selected = {name for alias in aliases for name in _CORRUPTIONS_BY_ALIAS[str(alias)]}
    return [
        Condition(name, severity)
        for name in CORRUPTIONS
        for severity in SEVERITIES
        if name in selected and str(severity) in severity_strings
    ]
