"""Fills the feature caches of a model's frozen encoders, and collates batches from them.

The features are computed by the model's own methods, so an edit to an encoder applies to them too.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain, groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusevqa.data.batches import Batch, list_image_questions, list_unique_images
from fusevqa.data.cache import compute_digest
from fusevqa.data.images import IMAGE_DECODING_CODE, ImageRef
from fusevqa.data.loader import TEXT_ENCODER_BATCH_SIZES
from fusevqa.devices.distributed import all_gather, get_rank_shard, is_initialized
from fusevqa.devices.hardware import Hardware
from fusevqa.models.execution.fast_paths import FastPath
from fusevqa.models.execution.feature_cache import (
    FeatureCache,
    TokenizedText,
    describe_encoder,
    pad_texts,
)
from fusevqa.models.execution.probe import create_probe_batch, move_to_model_device, set_eval_mode
from fusevqa.models.fusion.backbones import get_config_values
from fusevqa.models.fusion.config import TEXT_TOWER
from fusevqa.models.fusion.preprocessing import (
    CachedFeatures,
    Inputs,
    Preprocessor,
    QuestionPreprocessor,
)

if TYPE_CHECKING:
    from fusevqa.models.fusion.model import FusionModel

_INPUT_FIELDS = {"text": "questions", TEXT_TOWER: "tower_questions", "vision": "pixels"}
_MAX_QUESTIONS_PER_IMAGE = 16  # In one grounding pass, which copies the patches per question.


class _Pair(NamedTuple):
    """A cache item when the image features depend on the question."""

    image: ImageRef
    token_ids: list[int]

    @property
    def digest(self) -> str:
        return compute_digest(f"{self.image.digest} {self.token_ids}")


@dataclass(frozen=True)
class Collator:
    """Like `Preprocessor.collate`, but with `CachedFeatures` for each role in `caches`.

    With a text tower, `caches["vision"]` holds the grounding of each image-question pair. That is
    5 KB in 16 bits, and an image's patches are 300 KB, so `patch_cache` exists only if needed.
    """

    preprocessor: Preprocessor
    caches: dict[str, FeatureCache]
    patch_cache: FeatureCache | None = None

    def __call__(self, batch: Batch, answers: Sequence[str] | None = None) -> Inputs:
        return (self.collate_fields if self.caches else self.preprocessor.collate)(batch, answers)

    def collate_fields(self, batch: Batch, answers: Sequence[str] | None) -> Inputs:
        preprocessor = self.preprocessor
        has_tower = preprocessor.tower_questions is not None
        return Inputs(
            self._collate_images(batch),
            self._collate_texts("text", batch.questions),
            np.array(batch.photo_of_question),
            preprocessor.answers(answers) if answers else None,
            self._collate_texts(TEXT_TOWER, batch.questions) if has_tower else None,
        )

    def collate_prompts(self, model: "FusionModel", batches: Sequence[Sequence[str]]) -> list[Any]:
        """Cache and collate batches of answer prompts, for `ScoringFusion.embed_answers`."""
        role = TEXT_TOWER if self.preprocessor.tower_questions else "text"
        self.fill_texts(model, role, list(chain(*batches)), unit="answers")
        return [self._collate_texts(role, prompts) for prompts in batches]

    def _collate_texts(self, role: str, texts: Sequence[str]) -> Any:
        return self._collate_token_ids(role, self._get_tokenizer(role).tokenize(texts))

    def _collate_token_ids(self, role: str, token_ids: Sequence[list[int]]) -> Any:
        padded = self._get_tokenizer(role).pad(token_ids)
        if cache := self.caches.get(role):
            return CachedFeatures(cache.read(list(map(TokenizedText, token_ids))), padded)
        return padded

    def _collate_images(self, batch: Batch) -> Any:
        if not (cache := self.caches.get("vision")):
            return self.preprocessor.images(batch.photos)
        if self.preprocessor.tower_questions:
            vectors, attended, maps = cache.read(self._list_pairs([batch]))
            vectors = vectors[np.unique(batch.photo_of_question, return_index=True)[1].tolist()]
            patches = vectors.new_empty(len(vectors), 0, vectors.shape[1])
            if self.patch_cache:
                (patches,) = self.patch_cache.read(batch.photos)
            features: tuple[Tensor, ...] = vectors, attended, maps, patches
        else:
            features = cache.read(batch.photos)
        # As an object array, the references are not traversed when the batch moves to a device.
        return CachedFeatures(features, np.fromiter(batch.photos, object))

    def _get_tokenizer(self, role: str) -> QuestionPreprocessor:
        return self.preprocessor.questions if role == "text" else self.preprocessor.prompts

    def _list_pairs(self, batches: Sequence[Batch]) -> list[_Pair]:
        pairs = list_image_questions(batches)
        questions = list(dict.fromkeys(question for _, question in pairs))
        token_ids = dict(zip(questions, self.preprocessor.prompts.tokenize(questions), strict=True))
        return [_Pair(image, token_ids[question]) for image, question in pairs]

    # Filling the caches. The model must be on its device.

    def fill_texts(self, model: "FusionModel", role: str, texts: Sequence[str], unit: str) -> None:
        if not (texts and (cache := self.caches.get(role))):
            return
        tokenizer, device = self._get_tokenizer(role), cache.hardware.device

        def encode(token_ids: Any) -> Iterable[Sequence[Tensor]]:
            vectors, *tokens = _compute_text_features(model, role, token_ids)
            lengths = token_ids.lengths.tolist()
            return zip(vectors.cpu(), *(flat.cpu().split(lengths) for flat in tokens), strict=True)

        items = map(TokenizedText, tokenizer.tokenize(texts))
        make_batches = partial(batched, n=TEXT_ENCODER_BATCH_SIZES[device.type])
        cache.fill(items, make_batches, partial(pad_texts, tokenizer), encode, unit)

    def fill_images(
        self, model: "FusionModel", batches: Sequence[Batch], images: Sequence[ImageRef]
    ) -> None:
        """Encode `images`. With a text tower, encode them for each of their questions."""
        if self.preprocessor.tower_questions:
            image_set = set(images)
            pairs = [pair for pair in self._list_pairs(batches) if pair.image in image_set]
            self._fill_pairs(model, pairs)
            return
        cache, preprocessor = self.caches["vision"], self.preprocessor.images

        def encode(pixels: Tensor) -> Iterable[Sequence[Tensor]]:
            features = model.compute_image_features(pixels, None, np.arange(len(pixels)))
            return zip(*(tensor.cpu() for tensor in features[:2]), strict=True)

        make_batches = partial(batched, n=preprocessor.get_batch_size(cache.hardware))
        cache.fill(images, make_batches, preprocessor, encode, "images")

    def _fill_pairs(self, model: "FusionModel", pairs: Sequence[_Pair]) -> None:
        """The `pairs` of an image must be adjacent, so that it is encoded once."""
        cache, patch_cache = self.caches["vision"], self.patch_cache
        batch_size = self.preprocessor.images.get_batch_size(cache.hardware)

        def make_batches(missing_pairs: list[_Pair]) -> Iterator[Sequence[_Pair]]:
            by_image = (list(group) for _, group in groupby(missing_pairs, attrgetter("image")))
            for groups in batched(by_image, batch_size):
                yield from batched(chain(*groups), batch_size * _MAX_QUESTIONS_PER_IMAGE)

        def encode(inputs: tuple[Any, ...]) -> Iterable[Sequence[Tensor]]:
            pixels, token_ids, image_indices, digests = inputs
            features = model.compute_image_features(pixels, token_ids, image_indices)
            vectors, attended, maps, patches = (tensor.cpu() for tensor in features[:4])
            if patch_cache:
                patch_cache.add(dict(zip(digests, zip(patches), strict=True)))
            return zip(vectors[image_indices], attended, maps, strict=True)

        if patch_cache:
            cache.store.invalidate(
                pair for pair in pairs if pair.image.digest not in patch_cache.store
            )
        cache.fill(pairs, make_batches, self._collate_pairs, encode, "image-question pairs")

    def _collate_pairs(self, pairs: Sequence[_Pair]) -> tuple[Any, ...]:
        images = list(dict.fromkeys(pair.image for pair in pairs))
        indices = {image: index for index, image in enumerate(images)}
        return (
            self.preprocessor.images(images),
            self._collate_token_ids(TEXT_TOWER, [pair.token_ids for pair in pairs]),
            np.array([indices[pair.image] for pair in pairs]),
            [image.digest for image in images],
        )


def build_collator(
    model: "FusionModel",
    batches: Sequence[Batch],
    hardware: Hardware,
    *,
    distributed: bool = False,
    cache_images: bool = True,
) -> Collator:
    """Fill the caches for `batches`. This may move `model` to `hardware.device`.

    With `distributed`, all ranks must call it, and they share the work.
    """
    roles = [role for role in list_cacheable_roles(model) if cache_images or role != "vision"]
    if not roles:
        return Collator(model.preprocessor, {})
    questions = list(dict.fromkeys(chain(*(batch.questions for batch in batches))))
    with set_eval_mode(model):
        collator = _open_caches(model, roles, hardware)
        model.to(hardware.device)
        for role in roles:
            fill: Callable[[Sequence[Any]], None]
            items: Sequence[Any]
            if role == "vision":
                fill = partial(collator.fill_images, model, batches)
                items = list_unique_images(batches)
            else:
                fill, items = partial(collator.fill_texts, model, role, unit="questions"), questions
            if distributed and is_initialized():
                fill(get_rank_shard(items))
                all_gather(None)
                collator.caches[role].reload()
                if role == "vision" and collator.patch_cache:
                    collator.patch_cache.reload()
            fill(items)  # After sharding, nothing is missing unless the ranks do not share a disk.
    return collator


def collate_with_features(model: "FusionModel", batch: Batch, answers: Sequence[str]) -> Inputs:
    """Return what a `Collator` would, but in fp32 and without a disk."""
    inputs = _collate_uncached(model, batch, answers)
    for role, features in _compute_features(model, list_cacheable_roles(model), inputs).items():
        field = _INPUT_FIELDS[role]
        cached: Any = CachedFeatures(features, getattr(inputs, field))
        inputs = inputs._replace(**{field: cached})
    return inputs


def list_cacheable_roles(model: "FusionModel") -> list[str]:
    roles = filter(model.is_frozen, (role for role in _INPUT_FIELDS if role in model.options.roles))
    return [role for role in roles if model.can_use(FastPath.FEATURE_CACHE, role)]


def _collate_uncached(model: "FusionModel", batch: Batch, answers: Sequence[str] = ()) -> Inputs:
    inputs = Collator(model.preprocessor, {}).collate_fields(batch, answers)
    return move_to_model_device(inputs, model)


def _open_caches(model: "FusionModel", roles: Sequence[str], hardware: Hardware) -> Collator:
    preprocessor = model.preprocessor
    with create_probe_batch() as batch:
        inputs = _collate_uncached(model, batch)
    caches, patch_cache = {}, None
    identities = {
        role: [get_config_values(model.get_config(role)), describe_encoder(getattr(model, role))]
        for role in roles
    }
    for role, features in _compute_features(model, roles, inputs).items():
        shapes = [tensor.shape[1:] for tensor in features]
        settings: dict[str, Any] = {"encoder": identities[role]}
        if role == "text":
            shapes[1] = torch.Size([-1, *shapes[1]])
        elif role == "vision":
            settings |= {"code": IMAGE_DECODING_CODE, "images": preprocessor.images.get_settings()}
        if role == "vision" and TEXT_TOWER in roles:
            mean_question = model.scoring_fusion.get_buffer("mean_question").tolist()
            settings |= {"text_tower": identities[TEXT_TOWER], "mean_question": mean_question}
            features, shapes, patches = features[:3], shapes[:3], features[3]
            if patches.numel():
                patch_shapes = [patches.shape[1:]]
                patch_cache = FeatureCache(hardware, patch_shapes, probe=[patches], **settings)
        caches[role] = FeatureCache(hardware, shapes, probe=features, **settings)
    return Collator(preprocessor, caches, patch_cache)


@torch.no_grad()
def _compute_features(
    model: "FusionModel", roles: Sequence[str], inputs: Inputs
) -> dict[str, tuple[Tensor, ...]]:
    """Return the `CachedFeatures.features` of each role. `roles` must list text encoders first."""
    features: dict[str, tuple[Tensor, ...]] = {}
    for role in roles:
        encoder_input = getattr(inputs, _INPUT_FIELDS[role])
        if role != "vision":
            features[role] = _compute_text_features(model, role, encoder_input)
            continue
        tower_ids: Any = inputs.tower_questions
        if TEXT_TOWER in features:
            tower_ids = CachedFeatures(features[TEXT_TOWER], tower_ids)
        images = model.compute_image_features(encoder_input, tower_ids, inputs.photo_of_question)
        features[role] = images[:4]
    return features


def _compute_text_features(model: "FusionModel", role: str, token_ids: Any) -> tuple[Tensor, ...]:
    if role == TEXT_TOWER:
        return (model.encode_with_tower(token_ids),)
    vectors, tokens = model.encode_questions(token_ids)
    return vectors, tokens.unpadded()
