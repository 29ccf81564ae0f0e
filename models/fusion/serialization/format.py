"""The schema that checkpoints and exports share, and the safetensors files that hold weights.

The field names of the `msgspec.Struct` classes are keys on disk. To rename an attribute, keep its
key with `msgspec.field(name=...)`.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from fusevqa import __version__
from fusevqa.code_version import CodeVersion
from fusevqa.configuration import iter_dotted_items
from fusevqa.data.contamination import SelectionSplit, TrainingDataIndex
from fusevqa.errors import InputError, format_truncated_list
from fusevqa.models import hub
from fusevqa.models.fusion.backbones import Source
from fusevqa.models.fusion.config import ALL_ROLES, ROLES, FusionKind, ModelOptions
from fusevqa.models.fusion.lora import Adapter
from fusevqa.models.ranking.calibration import BetaCalibration
from fusevqa.paths import redact_local_paths

Weights = dict[str, Tensor]

FORMAT_VERSION = 2
# Weights are stored in groups: one for each backbone, one for the fusion, and `ADDED` for the rest,
# such as LoRA adapters and the layers of a subclass.
FUSION, ADDED = "fusion", "added"
WEIGHT_GROUPS = (*ALL_ROLES, FUSION, ADDED)
TRAINING_ANSWERS_FILE = "training_answers.json"
RECOPY_HINT = "Copy or download the model again."


class WeightLocation(NamedTuple):
    """Where a `state_dict` entry is stored: `StoredModel.weights[group][name]`."""

    group: str
    name: str


class ModelStructure(msgspec.Struct, kw_only=True):
    """What loading needs besides the options, the backbones' files and the weights."""

    frozen: dict[str, str] = {}
    """By role: the digest of a frozen backbone's weights."""
    sources: dict[str, Source] = {}
    """By role: the hub model whose weights are identical to those of a frozen backbone."""
    replaced: dict[str, list[str]] = {}
    """By role: the hub names of the backbone weights that the model removed, wrapped or resized."""
    adapters: list[Adapter] = []
    changed_layers: dict[str, str] = {}
    """The layers and weights that changed after the constructor ran, as in `describe_layers`."""
    vocabulary_sizes: dict[str, int] | None = msgspec.field(default=None, name="vocabularies")
    """By role: the number of tokens in the tokenizer."""


class Manifest(ModelStructure, kw_only=True):
    """The contents of an export's fusevqa.json."""

    format_version: int
    model: dict[str, Any]
    """The `ModelOptions`."""
    code_version: CodeVersion | None = None
    training: dict[str, Any] | None = None
    chosen_on: dict[str, str] | None = None
    """The benchmark and split on which these weights were selected."""
    calibration: BetaCalibration | None = None
    training_answer_count: int | None = None
    """The number of answers in `TRAINING_ANSWERS_FILE`. None before release 0.3.0."""
    omitted_roles: list[str] = msgspec.field(default_factory=list, name="left_out")
    """The backbones whose weights and tokenizers are loaded from the hub."""
    half: bool = False
    files: list[str] | None = None
    """The required files other than the fusion's weights. None in format 1."""
    card_digests: dict[str, str] = msgspec.field(default_factory=dict, name="cards")
    """By filename: the digest of the generated model card, to detect that a user has edited it."""


@dataclass
class StoredModel:
    """A serialized model, as read from or written to a checkpoint or an export."""

    options: ModelOptions
    structure: ModelStructure
    files: dict[str, dict[str, bytes]]
    """By role, then by filename: a backbone's config, and its tokenizer or image processor."""
    weights: dict[str, Weights]
    """By group. A backbone's weights have their hub names, because transformers renames layers
    between releases. A backbone is absent if its weights are to be loaded from the hub."""
    trained_on: TrainingDataIndex
    chosen_on: SelectionSplit | None = None
    code_version: CodeVersion | None = None
    """The code that trained the weights. None if it was not recorded."""
    training: dict[str, Any] | None = None
    """The run's options, question count and validation score, for the model card."""
    calibration: BetaCalibration | None = None
    """Not copied to a loaded `FusionModel`, because further training would invalidate it."""
    training_answers: tuple[str, ...] | None = None
    """See `FusionModel.training_answers`. None before release 0.3.0."""
    path: Path = field(default_factory=Path)
    """The checkpoint or export that it was read from."""

    def find_fusion_weights(self, suffix: str) -> list[Tensor]:
        """Match names by `suffix`, because a subclass that wraps the fusion changes the prefix."""
        return [
            tensor
            for group in (FUSION, ADDED)
            for name, tensor in self.weights.get(group, {}).items()
            if name.endswith(suffix)
        ]


def build_header(stored: StoredModel) -> dict[str, Any]:
    """Return the keys that a checkpoint and a manifest have in common, as JSON values.

    Local paths are removed from backbone names, but not from `init_args`, which loading needs.
    """
    options = asdict(stored.options)
    for role in ROLES:
        options[role]["name"] = redact_local_paths(options[role]["name"])
    options["fusion"]["teacher"] = redact_local_paths(options["fusion"]["teacher"])
    header: dict[str, Any] = {"format_version": FORMAT_VERSION, "fusevqa_version": __version__}
    if stored.code_version:
        header["code_version"] = asdict(stored.code_version)
    return {**header, "model": options, **msgspec.to_builtins(stored.structure)}


def require_supported_format(header: Mapping[str, Any], path: Path) -> None:
    format_version = header.get("format_version")
    if format_version not in (1, FORMAT_VERSION):
        raise InputError(
            f"{path} has format_version {format_version}, but this release reads only versions 1 "
            f"and {FORMAT_VERSION}. Upgrade fusevqa."
        )


def parse_model_options(values: object, path: Path) -> ModelOptions:
    """An unknown fusion or option is reported as a code mismatch, not as file corruption."""
    stored_options = dict(iter_dotted_items(parse_value(values, dict[str, Any], path)))
    fusion_kind = stored_options.get("fusion.kind", "pooled")
    if fusion_kind not in (known_kinds := get_args(FusionKind)):
        raise InputError(
            f"{path} has the unknown fusion.kind {fusion_kind}; expected one of "
            f"{', '.join(known_kinds)}. Load it with the code that trained it, or upgrade fusevqa."
        )
    options = parse_value(values, ModelOptions, path)
    if unknown_keys := stored_options.keys() - dict(iter_dotted_items(asdict(options))):
        names = format_truncated_list(sorted(unknown_keys))
        raise InputError(f"{path} has the unknown option {names}. Correct it, or upgrade fusevqa.")
    return options


def parse_value[T](value: object, expected_type: type[T], path: Path) -> T:
    """Validate a `value` that was read from `path`, and convert it to `expected_type`."""
    try:
        return msgspec.convert(value, expected_type)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is corrupted: {error}. {RECOPY_HINT}") from error


def group_weights(
    state_dict: Mapping[str, Tensor], locations: Mapping[str, WeightLocation]
) -> dict[str, Weights]:
    """Rearrange `state_dict` into the layout of `StoredModel.weights`."""
    weights: dict[str, Weights] = {group: {} for group in WEIGHT_GROUPS}
    for key, tensor in state_dict.items():
        group, name = locations[key]
        weights[group][name] = tensor
    return weights


def compute_weights_digest(weights: Weights) -> str:
    """Hash the values, shapes and layer indices. The rest of a name depends on transformers."""
    lines = []
    for name, tensor in weights.items():
        content = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
        layer_indices = [component for component in name.split(".") if component.isdigit()]
        lines.append(f"{layer_indices} {list(tensor.shape)} {hashlib.sha256(content).hexdigest()}")
    return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()


def convert_to_half(weights: Weights) -> Weights:
    """Cast matrices to fp16. Vectors, and matrices that would overflow, keep their dtype."""
    return {
        name: tensor.half()
        if tensor.is_floating_point() and tensor.ndim > 1 and tensor.half().isfinite().all()
        else tensor
        for name, tensor in weights.items()
    }


def convert_index_to_tensors(data_index: TrainingDataIndex) -> Weights:
    return {name: torch.tensor(array) for name, array in data_index.to_arrays().items()}


def write_weights(weights: Weights, path: Path) -> None:
    """Write a safetensors file. Tensors that share storage, which it forbids, are copied."""
    tensors, storage_pointers = {}, set[int]()
    for name, tensor in weights.items():
        pointer = tensor.untyped_storage().data_ptr()
        tensors[name] = (tensor.clone() if pointer in storage_pointers else tensor).contiguous()
        storage_pointers.add(pointer)
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise InputError(f"Cannot write {path.name}: {error}. Free up disk space.") from error


def read_weights(path: Path) -> Weights:
    with hub.translate_load_errors(str(path)):
        return load_file(path)
