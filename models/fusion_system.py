"""A trained fusion model as a system for the evaluator."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from itertools import batched

import msgspec
import torch

from fusevqa.data.batches import Batch, list_unique_images
from fusevqa.data.cache import get_cached_digest
from fusevqa.data.contamination import SelectionSplit
from fusevqa.data.loader import TEXT_ENCODER_BATCH_SIZES, make_loader
from fusevqa.devices.hardware import Hardware, configure_backends
from fusevqa.errors import InputError, require_in_range
from fusevqa.evaluation.system import Answer, Context, RankingSystem, System
from fusevqa.files import compute_content_digest
from fusevqa.models.execution.cached_inputs import build_collator
from fusevqa.models.execution.fast_paths import find_override
from fusevqa.models.fusion.config import MAX_BEAMS, ModelOptions
from fusevqa.models.fusion.fusions.answer_scores import MASKED_SCORE, find_answers
from fusevqa.models.fusion.fusions.classifier import (
    VocabularyEntry,
    build_vocabulary_entries,
    format_answer_prompts,
)
from fusevqa.models.fusion.model import FusionModel
from fusevqa.models.fusion.preprocessing import Inputs, get_relative_area
from fusevqa.models.fusion.serialization.export import read_selection_data
from fusevqa.models.fusion.serialization.format import StoredModel
from fusevqa.models.fusion.serialization.loader import (
    get_modification_time,
    load_model,
    read_stored_model,
    resolve_model_path,
)
from fusevqa.models.fusion.tensors import Prefix
from fusevqa.models.ranking.calibration import UNCALIBRATED
from fusevqa.models.stage import PRELOADED_MODELS, load_exclusively
from fusevqa.paths import BEST_DIR, LAST_CHECKPOINT, expand_user_path

_MAX_GPU_SEQUENCES, _SEQUENCES_PER_GIB = 1024, 32
_MAX_GPU_IMAGES = 192  # Each loader worker holds two batches of images in shared memory.


class FusionSystem(RankingSystem):
    resumable = True

    def __init__(self, context: Context, weights: str, beams: int | None = None) -> None:
        """`weights` is a run directory, a checkpoint, an export or a hub id.

        `beams` overrides the stored `model.beams`.
        """
        require_in_range("beams", beams, 1, MAX_BEAMS)
        self.hardware, self.beams = context.hardware, beams
        self._is_evaluation = context.questions is not None
        self.weights = resolve_model_path(weights).absolute()
        # A run means its best weights, except on the questions that selected them: then its last.
        last_path = (expand_user_path(weights) / LAST_CHECKPOINT).absolute()
        has_last = self.weights == last_path.with_name(BEST_DIR) and last_path.is_file()
        if has_last and _was_selected_on(read_selection_data(self.weights), context):
            self.weights, has_last = last_path, False
        self._last_checkpoint = (last_path, get_modification_time(last_path)) if has_last else None
        self._modification_time = get_modification_time(self.weights)
        with ThreadPoolExecutor(1) as executor:  # Hashing a 4 GB checkpoint takes seconds.
            compute_digest = partial(compute_content_digest, self.weights)
            digest = executor.submit(get_cached_digest, "sha256", self.weights, compute_digest)
            stored, model = self._load_model()
        self.trained_on, self.chosen_on = model.trained_on, model.chosen_on
        self.preprocessor, self.options = model.preprocessor, model.options
        self.description = {
            "weights": self.weights if expand_user_path(weights).exists() else weights,
            "model": asdict(self.options),
            "sha256": digest.result(),
        }
        if stored.calibration:
            self.description["calibration"] = msgspec.to_builtins(stored.calibration)
        self._ranker = model.answer_ranker
        self._answer_override = find_override(model, "answer", "generate")
        self._choice_vocabulary = ChoiceVocabulary(self.hardware)
        self._resident_model: FusionModel | None = None
        if context.keeps_weights:
            model.enable_fast_paths(self.hardware)
            model.to(self.hardware.device).cast_weights_for_inference()
            self._resident_model = model
        else:
            PRELOADED_MODELS[self] = model

    def resolve_for_evaluation(self, context: Context) -> System:
        """Switch to the last checkpoint if needed, unless the run has overwritten it since."""
        if self._last_checkpoint and _was_selected_on(self.chosen_on, context):
            path, modification_time = self._last_checkpoint
            if path.is_file() and get_modification_time(path) == modification_time:
                return FusionSystem(context, str(path), self.beams)
        return self

    def count_truncated_questions(self, questions: Sequence[str]) -> int:
        truncated = self.preprocessor.find_truncated(questions)
        return sum(question in truncated for question in questions)

    def get_default_batch_size(self, questions_per_image: float) -> int:
        if self.hardware.device.type == "cuda":
            return compute_gpu_batch_size(self.options, self.hardware, questions_per_image)
        return super().get_default_batch_size(questions_per_image)

    def answer(self, batches: Sequence[Batch]) -> Iterator[list[str]]:
        return self._map_batches(batches, lambda model, inputs, _: list(model.answer(inputs)))

    def check_choices(self, choices: Collection[str]) -> None:
        self._require_probabilities()
        self._ranker.check_choices(choices)

    def rank(self, batches: Sequence[Batch], top_k: int) -> Iterator[list[list[Answer]]]:
        def rank_batch(model: FusionModel, inputs: Inputs, batch: Batch) -> list[list[Answer]]:
            choices = batch.get_choices_per_question()
            prefix = self._choice_vocabulary.compute_prefix(model, inputs, choices)
            return model.rank_answers(prefix, choices, top_k)

        self._require_probabilities()
        return self._map_batches(batches, rank_batch)

    def _require_probabilities(self) -> None:
        if self._answer_override:
            raise InputError(
                f"There are no probabilities to rank answers by, since {self._answer_override}. "
                "Remove --top_k and the choices, or override the model's `search` instead."
            )

    def _map_batches[Result](
        self, batches: Sequence[Batch], function: Callable[[FusionModel, Inputs, Batch], Result]
    ) -> Iterator[Result]:
        configure_backends(self.hardware)
        model, collate = self._prepare_model(batches)
        loader = make_loader(batches, collate, self.hardware)
        for batch, inputs in zip(batches, loader, strict=True):
            with torch.inference_mode(), self.hardware.autocast():
                result = function(model, self.hardware.to_device(inputs), batch)
            yield result

    def _load_model(self) -> tuple[StoredModel, FusionModel]:
        stored = read_stored_model(self.weights)
        model = load_exclusively(
            partial(load_model, FusionModel, stored, inference_only=True)
        ).eval()
        if get_modification_time(self.weights) != self._modification_time:
            raise InputError(
                f"{self.weights} changed while it was in use. Use a copy of a run in progress."
            )
        model.options = replace(model.options, beams=self.beams or model.options.beams)
        model.calibration = stored.calibration or UNCALIBRATED
        model.training_answers = stored.training_answers or ()  # Release 0.2.0 stored no spellings.
        return stored, model

    def _prepare_model(
        self, batches: Sequence[Batch]
    ) -> tuple[FusionModel, Callable[[Batch], Inputs]]:
        """Return the model on its device, and the function that collates its inputs."""
        if self._resident_model:
            return self._resident_model, self.preprocessor.collate
        model = PRELOADED_MODELS.pop(self, None) or self._load_model()[1]
        images = list_unique_images(batches)
        # For one image, verifying the fast paths and hashing the encoders costs more than it saves.
        if len(images) == 1 and not self._is_evaluation:
            return model.to(self.hardware.device), model.preprocessor.collate
        model.enable_fast_paths(self.hardware)
        # A corruption sweep uses each version of an image once, and could fill the disk.
        cache_images = not any(image.condition for image in images)
        collate = build_collator(model, batches, self.hardware, cache_images=cache_images)
        model.to(self.hardware.device).cast_weights_for_inference()  # After hashing the weights.
        return model, collate


class ChoiceVocabulary:
    """Adds a question's choices to the classifier's vocabulary, so that all are scored alike.

    Scored by the decoder alone, an out-of-vocabulary choice would lose to any other choice.
    """

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.entries: dict[str, VocabularyEntry | None] = {}
        """By choice. None if the choice is already in the model's vocabulary."""

    def compute_prefix(
        self, model: FusionModel, inputs: Inputs, choices: Sequence[Sequence[str]]
    ) -> Prefix:
        """Like `model.prefix_of`, but each question's answer scores include its `choices`."""
        if not model.options.fusion.has_scorer:
            return model.prefix_of(inputs)
        unique_choices = dict.fromkeys(choice for options in choices for choice in options)
        self._add_entries(
            model, [choice for choice in unique_choices if choice not in self.entries]
        )
        added = {
            choice.lower(): entry for choice in unique_choices if (entry := self.entries[choice])
        }
        if not added:
            return model.prefix_of(inputs)
        with model.answer_classifier.scorer.extend_vocabulary(list(added.values())):
            prefix = model.prefix_of(inputs)
        if prefix.answer_scores:  # Mask the answers that were added for other questions.
            allowed = (
                {choice.lower() for choice in options if self.entries[choice]}
                for options in choices
            )
            mask = torch.tensor([[text not in texts for text in added] for texts in allowed])
            added_scores = prefix.answer_scores.scores[:, -len(added) :]
            added_scores.masked_fill_(self.hardware.to_device(mask), MASKED_SCORE)
        return prefix

    def _add_entries(self, model: FusionModel, choices: Sequence[str]) -> None:
        preprocessor, hardware = model.preprocessor, self.hardware
        classifier = model.answer_classifier
        for batch in batched(choices, TEXT_ENCODER_BATCH_SIZES[hardware.device.type]):
            is_exact_match, is_lower_case_match = (
                find_answers(
                    hardware.to_device(preprocessor.answers(texts)), classifier.scorer.token_ids
                )[0]
                for texts in (batch, [choice.lower() for choice in batch])
            )
            pairs = zip(batch, (is_exact_match | is_lower_case_match).tolist(), strict=True)
            self.entries |= dict.fromkeys(batch)
            if new_choices := [choice for choice, is_known in pairs if not is_known]:
                texts = [choice.lower() for choice in new_choices]
                prompts = hardware.to_device(preprocessor.prompts(format_answer_prompts(texts)))
                embeddings = classifier.embed_answers(model, prompts)
                entries = build_vocabulary_entries(texts, embeddings, preprocessor)
                self.entries |= zip(new_choices, entries, strict=True)


def compute_gpu_batch_size(
    options: ModelOptions, hardware: Hardware, questions_per_image: float
) -> int:
    """Return the inference batch size. It is large, since decoding is bound by kernel launches."""
    memory_fraction = min(
        _SEQUENCES_PER_GIB * hardware.total_memory_bytes / 2**30 / _MAX_GPU_SEQUENCES, 1
    )
    max_images = _MAX_GPU_IMAGES / get_relative_area(options.vision.image_size)
    max_questions = min(_MAX_GPU_SEQUENCES / options.beams, max_images * questions_per_image)
    return max(int(memory_fraction * max_questions), 1)


def _was_selected_on(selection: SelectionSplit | None, context: Context) -> bool:
    if not (selection and context.questions):
        return False
    return selection.overlaps(context.questions_with_images)
