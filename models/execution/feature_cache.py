"""`FeatureCache`: a frozen encoder's output on disk, in the hardware's precision."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from fusevqa.data.cache import (
    DiskCache,
    HasDigest,
    compute_cache_key,
    compute_digest,
    get_cache_directory,
)
from fusevqa.data.loader import make_loader
from fusevqa.devices.hardware import Hardware
from fusevqa.files import open_atomic
from fusevqa.models.execution.probe import is_close
from fusevqa.models.fusion.preprocessing import QuestionPreprocessor
from fusevqa.models.fusion.serialization.format import compute_weights_digest
from fusevqa.models.fusion.tensors import Padded

# The attributes of a module that do not affect its output.
_IGNORED_ATTRIBUTES = ("training", "name_or_path", "gradient_checkpointing")
_FORMAT_VERSION = 2


class TokenizedText(NamedTuple):
    token_ids: list[int]

    @property
    def digest(self) -> str:
        return compute_digest(str(self.token_ids))


def pad_texts(preprocessor: QuestionPreprocessor, texts: Sequence[TokenizedText]) -> Padded:
    return preprocessor.pad([text.token_ids for text in texts])


class FeatureCache:
    """Maps an image, a text or a pair of them to one tensor for each of `shapes`."""

    def __init__(
        self,
        hardware: Hardware,
        shapes: Sequence[Sequence[int]],
        *,
        code: Sequence[Any] = (),
        probe: Sequence[Tensor] = (),
        **settings: object,
    ) -> None:
        """The last of `shapes` may start with -1, for a variable number of tokens.

        `settings` and `code` must cover everything that affects the features, except what `probe`
        covers. `probe` is the encoder's fp32 output for a fixed input: an edit that changes it
        selects another directory, and an edit that does not keeps the cache.
        """
        self.hardware, self.shapes = hardware, shapes
        settings |= {"numerics": hardware.numerics_key, "shapes": shapes, "format": _FORMAT_VERSION}
        if probe:
            directory = get_cache_directory(
                "features", "probes", compute_cache_key(code, **settings)
            )
            settings["probe"] = _register_probe(directory, probe)
        self._open_store = partial(DiskCache, "features", code=code, **settings)
        self.store = self._open_store()

    def reload(self) -> None:
        """Pick up the entries that other processes have written."""
        self.store = self._open_store()

    def fill[Item: HasDigest, Prepared](
        self,
        items: Iterable[Item],
        make_batches: Callable[[list[Item]], Iterable[Sequence[Item]]],
        collate: Callable[[Sequence[Item]], Prepared],
        encode: Callable[[Prepared], Iterable[Sequence[Tensor]]],
        unit: str,
    ) -> None:
        """Compute the missing `items`.

        `collate` runs in loader workers. `encode` yields each item's tensors, on the CPU.
        """
        hardware = self.hardware

        def compute(missing_items: list[Item]) -> Iterator[bytes]:
            for inputs in make_loader(list(make_batches(missing_items)), collate, hardware):
                with torch.no_grad(), hardware.autocast():
                    features = list(encode(hardware.to_device(inputs)))
                yield from map(self._serialize, features)

        self.store.fill(items, compute, f"Encoding {unit}", unit)

    def add(self, features_by_digest: Mapping[str, Sequence[Tensor]]) -> None:
        items = features_by_digest.items()
        self.store.add(
            {key: self._serialize(value) for key, value in items if key not in self.store}
        )

    def read(self, items: Sequence[HasDigest]) -> tuple[Tensor, ...]:
        """Return one tensor per shape: stacked, or concatenated if its length is variable."""
        dtype = self.hardware.dtype
        values = [torch.frombuffer(bytearray(self.store[item]), dtype=dtype) for item in items]
        shapes = [shape for shape in self.shapes if shape[0] != -1]
        sizes = list(map(math.prod, shapes))
        fixed_size = sum(sizes)
        columns = torch.stack([value[:fixed_size] for value in values]).split(sizes, dim=1)
        features = [
            column.contiguous().view(len(items), *shape)
            for column, shape in zip(columns, shapes, strict=True)
        ]
        if len(shapes) < len(self.shapes):
            tokens = torch.cat([value[fixed_size:] for value in values])
            features.append(tokens.view(*self.shapes[-1]))
        return tuple(features)

    def _serialize(self, features: Sequence[Tensor]) -> bytes:
        values = torch.cat([tensor.flatten() for tensor in features]).to(self.hardware.dtype)
        return values.view(torch.uint8).numpy().tobytes()


def _register_probe(directory: Path, probe: Sequence[Tensor]) -> str:
    """Return the name of a stored probe that is close to `probe`, storing it if there is none.

    A hash of the values would not work, since they vary in their last bits with the thread count.
    """
    tensors = {str(index): tensor.contiguous() for index, tensor in enumerate(probe)}
    for path in sorted(directory.glob("*.safetensors")):
        if compute_digest(content := path.read_bytes()) == path.stem:  # Otherwise it is corrupted.
            stored = safetensors.torch.load(content)
            if all(is_close(tensor, stored[key]) for key, tensor in tensors.items()):
                return path.stem
    content = safetensors.torch.save({key: tensor.cpu().clone() for key, tensor in tensors.items()})
    name = compute_digest(content)
    with open_atomic(directory / f"{name}.safetensors") as file:
        file.write(content)
    return name


def describe_encoder(encoder: nn.Module) -> dict[str, object]:
    """Identify an encoder by its weights and its layers' attributes, which a config may omit."""
    layers = [
        (name, type(module).__name__, _get_attributes(module))
        for name, module in encoder.named_modules()
    ]
    weights = encoder.state_dict() | dict(encoder.named_buffers())
    digests = {name: compute_weights_digest({name: weight}) for name, weight in weights.items()}
    return {"layers": layers, "weights": digests}


def _get_attributes(module: nn.Module) -> dict[str, object]:
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, int | float | str | tuple)
        and not name.startswith("_")
        and name not in _IGNORED_ATTRIBUTES
    }
