"""The fusion model: ViT + BERT -> FC+ReLU -> a prefix from which GPT-2 generates the answer.

Each method that has a fast path calls it behind `self.can_use(...)`, next to the plain code.
Edit the plain code: `enable_fast_paths` compares the two, and disables a fast path that differs.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationConfig

from fusevqa.code_version import CodeVersion
from fusevqa.data.contamination import SelectionSplit, TrainingDataIndex
from fusevqa.data.metrics.normalization import build_spelling_mapper
from fusevqa.devices.hardware import Hardware
from fusevqa.errors import InputError
from fusevqa.evaluation.system import Answer
from fusevqa.models.execution import generation, packing, pooled_encoders
from fusevqa.models.execution.cpu_kernels import (
    ShortlistHead,
    bind_cast_frozen_weights,
    cast_linear_weights,
)
from fusevqa.models.execution.fast_paths import (
    FastPath,
    FastPaths,
    find_override,
    list_supported_paths,
)
from fusevqa.models.execution.probe import set_eval_mode
from fusevqa.models.execution.verification import filter_equivalent_paths
from fusevqa.models.fusion import encoders
from fusevqa.models.fusion.backbones import Backbone, Source
from fusevqa.models.fusion.config import (
    DEFAULT_ANSWER_TOKENS,
    MAX_ANSWER_TOKENS,
    ROLES,
    TEXT_TOWER,
    ModelOptions,
)
from fusevqa.models.fusion.encoders import ImageFeatures, QuestionFeatures
from fusevqa.models.fusion.fusions import BUILTIN_FUSIONS, build_fusion
from fusevqa.models.fusion.fusions.base import Fusion, Widths
from fusevqa.models.fusion.fusions.classifier import (
    AnswerClassifier,
    PrefixClassifier,
    ScoringFusion,
)
from fusevqa.models.fusion.fusions.grounding import Grounding, pool_by_relevance
from fusevqa.models.fusion.fusions.initialization import TrainingData
from fusevqa.models.fusion.lora import add_lora
from fusevqa.models.fusion.preprocessing import (
    AnswerPreprocessor,
    CachedFeatures,
    ImagePreprocessor,
    Inputs,
    Preprocessor,
    QuestionPreprocessor,
)
from fusevqa.models.fusion.serialization.export import write_export
from fusevqa.models.fusion.serialization.loader import (
    create_model,
    load_model,
    read_stored_model,
    resolve_model_path,
)
from fusevqa.models.fusion.serialization.serializer import serialize_model
from fusevqa.models.fusion.tensors import Padded, Prefix, copy_to_device, validate_prefix
from fusevqa.models.ranking.calibration import UNCALIBRATED
from fusevqa.models.ranking.decoding import GenerationOutput, SearchConfig, run_search
from fusevqa.models.ranking.ranker import AnswerRanker
from fusevqa.paths import expand_user_path

_MIN_QUESTION_TOKENS = 16  # The decoder positions reserved for a question that is in the prefix.


class Output(NamedTuple):
    loss: Tensor
    """The negative log-likelihood of an answer, averaged over the questions."""
    logits: Tensor
    """[all answer tokens, vocabulary] The labels are `inputs.answers.unpadded()`."""


class FusionModel(nn.Module):
    def __init__(self, options: ModelOptions, backbones: Mapping[str, Backbone]) -> None:
        super().__init__()
        self.options = options
        self.fast_paths = FastPaths()
        self.calibration = UNCALIBRATED
        """Applied to the confidences of `answer`. Only `FusionSystem` sets it."""

        # Provenance, which is stored with the weights.
        self.code_version: CodeVersion | None = None
        self.trained_on = TrainingDataIndex()
        self.chosen_on: SelectionSplit | None = None
        self.training_answers: tuple[str, ...] = ()
        """The classifier's answers that come from private data, in their original spelling."""
        self.sources: dict[str, Source] = {}
        self.initial_configs = {role: backbones[role].copy_config() for role in backbones}
        self.pretrained_configs = self.initial_configs
        """The backbones' configs before any subclass's constructor ran. Loading starts there."""
        self.constructed_layers: dict[str, str] | None = None
        """The layers as the constructor left them, which is all that loading can recreate."""

        vision, text, decoder = (backbones[role] for role in ROLES)
        self.vision, self.text, self.decoder = vision.model, text.model, decoder.model
        widths = Widths.from_configs(*map(self.get_config, ROLES))
        self.fusion = build_fusion(options.fusion, widths)
        self.prefix_classifier = None
        if options.fusion.classifier and not options.fusion.builtin_class.has_scorer:
            self.prefix_classifier = PrefixClassifier(options.fusion, widths)
        tower_questions = None
        if tower := backbones.get(TEXT_TOWER):
            self.text_tower = tower.model
            tower_questions = QuestionPreprocessor.from_config(
                tower.preprocessor, tower.model.config, lower_case=True
            )
        self.preprocessor = Preprocessor(
            ImagePreprocessor(vision.preprocessor, options.vision.image_size),
            QuestionPreprocessor.from_config(text.preprocessor, text.model.config),
            AnswerPreprocessor(decoder.preprocessor, DEFAULT_ANSWER_TOKENS),
            tower_questions,
        )
        self.set_max_answer_tokens(options.max_answer_tokens or DEFAULT_ANSWER_TOKENS)
        for role in options.roles:
            self._configure_backbone(role)
        self.train()  # transformers returns its models in eval mode.

    def forward(self, inputs: Inputs) -> Output:
        assert inputs.answers, "`forward` needs `inputs.answers`. For inference, call `answer`."
        images, questions = self.encode(inputs)
        prefix = self.add_answer_scores(self.fuse(images, questions, inputs.photo_of_question))
        logits = self.decode(prefix, inputs.answers)
        total_loss = functional.cross_entropy(logits, inputs.answers.unpadded(), reduction="sum")
        return Output(total_loss / len(inputs.photo_of_question), logits)

    # Encoding

    def encode(self, inputs: Inputs) -> tuple[ImageFeatures | Grounding, QuestionFeatures]:
        """Run all the encoders, and return the first two arguments of `fuse`."""
        images = self.compute_image_features(
            inputs.pixels, inputs.tower_questions, inputs.photo_of_question
        )
        return images, self.encode_questions(inputs.questions)

    def compute_image_features(
        self, pixels: Tensor, tower_questions: Padded | None, photo_of_question: np.ndarray
    ) -> ImageFeatures | Grounding:
        """Encode the images, and ground the questions in them if the model has a text tower."""
        if tower_questions is None:
            if self.can_use(FastPath.SKIP_IMAGE_TOKENS, "vision"):
                return self.encode_photos(pixels, include_tokens=False)
            return self.encode_photos(pixels)
        if cached := self._get_cached_features(pixels, "vision"):
            embeddings = self.encode_with_tower(tower_questions)
            return Grounding._make([*cached, embeddings, _get_token_ids(tower_questions)])
        return self.ground(self.encode_photos(pixels), tower_questions, photo_of_question)

    def encode_photos(
        self, pixels: Tensor | CachedFeatures, *, include_tokens: bool = True
    ) -> ImageFeatures:
        # With a text tower, `ground` takes the unpooled tokens, and the cache holds its output.
        grid = None if self.preprocessor.tower_questions else self.options.fusion.grid
        grid = grid if include_tokens else 0
        if isinstance(pixels, CachedFeatures):
            cached = self._get_cached_features(pixels, "vision")
            if cached and grid is not None and cached[1].shape[1] == grid**2:
                return ImageFeatures(*cached)
            pixels = self.preprocessor.images(pixels.source).to(pixels.features[0].device)
        vision, config = self.vision, self.get_config("vision")
        if grid == 0 and self.can_use(FastPath.CLASS_TOKEN_ONLY, "vision"):
            vision = pooled_encoders.ClassTokenViT(vision)
        if self.can_use(FastPath.CUDA_GRAPHS, "vision") and grid is not None:
            vision = self.fast_paths.get_cuda_graphs("vision", vision)
        processor = self.preprocessor.images.processor
        return encoders.encode_images(vision, config, processor, pixels, grid)

    def encode_questions(self, token_ids: Padded | CachedFeatures) -> QuestionFeatures:
        cached = self._get_cached_features(token_ids, "text")
        token_ids = _get_token_ids(token_ids)
        if cached:
            return QuestionFeatures(cached[0], Padded.from_flat(cached[1], token_ids.lengths))
        if self.can_use(FastPath.PACKED_QUESTIONS, "text"):
            text = self.text
            if self.can_use(FastPath.CUDA_GRAPHS, "text"):
                text = self.fast_paths.get_cuda_graphs("text", text)
            max_tokens = self.preprocessor.questions.max_tokens
            features = packing.encode_packed_questions(self.text, text, token_ids, max_tokens)
        else:
            config = self.get_config("text")
            features = encoders.encode_padded_questions(self.text, config, token_ids)
        if self.options.fusion.word_embeddings:
            vectors = encoders.add_word_embeddings(self.text, token_ids, features.vectors)
            return features._replace(vectors=vectors)
        return features

    def encode_with_tower(self, token_ids: Padded | CachedFeatures) -> Tensor:
        """Return [texts, embedding size]. Only for a fusion that `requires_text_tower`."""
        if cached := self._get_cached_features(token_ids, TEXT_TOWER):
            return cached[0]
        token_ids, config = _get_token_ids(token_ids), self.get_config(TEXT_TOWER)
        if self.can_use(FastPath.LAST_TOKEN_ONLY, TEXT_TOWER):
            return pooled_encoders.embed_siglip_texts(self.text_tower, token_ids.values)
        return encoders.encode_padded_questions(self.text_tower, config, token_ids).vectors

    def ground(
        self, photos: ImageFeatures, token_ids: Padded, photo_of_question: np.ndarray
    ) -> Grounding:
        """Pool each image's patches by their relevance to each question."""
        questions = self.encode_with_tower(token_ids)
        mean_question = self.scoring_fusion.get_buffer("mean_question")
        queries = functional.normalize(questions, dim=-1) - mean_question
        image_indices = copy_to_device(photo_of_question, questions.device)
        attended, maps, patches = pool_by_relevance(self.vision, photos, queries, image_indices)
        if not self.options.fusion.patch_scores:
            patches = patches[:, :0]
        return Grounding(
            photos.vectors, attended, maps, patches, questions, _get_token_ids(token_ids)
        )

    # Fusion and teacher-forced decoding

    def fuse(
        self,
        photos: ImageFeatures | Grounding,
        questions: QuestionFeatures,
        photo_of_question: np.ndarray,
    ) -> Prefix:
        image_indices = copy_to_device(photo_of_question, photos.vectors.device)
        output = self.fusion(photos, questions, image_indices)
        config = self.get_config("decoder")
        max_length = config.max_position_embeddings - self.preprocessor.answers.max_tokens
        return validate_prefix(
            output, photo_of_question, len(photos.vectors), config.hidden_size, max_length
        )

    def add_answer_scores(self, prefix: Prefix) -> Prefix:
        """Apply `model.fusion.classifier` to the output of `fuse`, unless that has been done."""
        if self.prefix_classifier is None or prefix.answer_scores:
            return prefix
        return prefix._replace(answer_scores=self.prefix_classifier(prefix.own))

    def decode(self, prefix: Prefix, answers: Padded) -> Tensor:
        """Return the teacher-forced logits: [all answer tokens, vocabulary]."""
        prefix = self.add_answer_scores(prefix)
        if self.can_use(FastPath.PACKED_DECODER, "decoder"):
            body = self.decoder.base_model
            if self.can_use(FastPath.CUDA_GRAPHS, "decoder"):
                body = self.fast_paths.get_cuda_graphs("decoder", body)
            elif self.can_use(FastPath.CAST_FROZEN_WEIGHTS, "decoder"):
                body = bind_cast_frozen_weights(body)
            logits = packing.compute_packed_logits(self.decoder, body, prefix, answers)
        else:
            logits = self.compute_padded_logits(prefix, answers)
        return prefix.scored(logits, answers)

    def compute_padded_logits(self, prefix: Prefix, answers: Padded) -> Tensor:
        embeddings, mask = prefix.to_padded().to_left_padded()
        answer_embeddings = self.decoder.get_input_embeddings()(answers.values[:, :-1])
        mask = torch.cat([mask, answers.mask[:, :-1]], dim=1).long()
        with force_fp32(self.decoder.get_output_embeddings()):
            logits = self.decoder(
                inputs_embeds=torch.cat([embeddings, answer_embeddings], dim=1),
                attention_mask=mask,
                position_ids=(mask.cumsum(dim=1) - 1).clamp(min=0),
                logits_to_keep=answers.values.shape[1],
                use_cache=False,
            ).logits
        return Padded(logits, answers.lengths).unpadded()

    # Inference

    @torch.no_grad()
    def answer(self, inputs: Inputs) -> Sequence[str]:
        """Return one answer per question: an `Answer`, if the model `has_probabilities`."""
        prefix = self.prefix_of(inputs)
        if self.has_probabilities:
            no_choices = [()] * len(inputs.photo_of_question)
            return [answers[0] for answers in self.rank_answers(prefix, no_choices, top_k=1)]
        token_ids, ranker = self.generate(prefix).tolist(), self.answer_ranker
        texts = ranker.tokenizer.batch_decode(token_ids, skip_special_tokens=True)
        return [ranker.normalize_text(text.strip()) for text in texts]

    def prefix_of(self, inputs: Inputs) -> Prefix:
        return self.add_answer_scores(self.fuse(*self.encode(inputs), inputs.photo_of_question))

    def rank_answers(
        self, prefix: Prefix, choices: Sequence[Sequence[str]], top_k: int
    ) -> list[list[Answer]]:
        """Return each question's `top_k` answers, restricted to its `choices` if it has any."""
        return self.answer_ranker.rank(
            lambda indices, config: self.search(prefix.select_questions(indices), config),
            self.search_config,
            choices,
            top_k,
        )

    def generate(self, prefix: Prefix) -> Tensor:
        """Return [questions, tokens], padded with EOS.

        This is only an extension point: `answer` calls it when a subclass overrides it or `answer`.
        To change decoding in this file, edit `search`.
        """
        return self.search(prefix, self.search_config).token_ids[:, 0]

    def search(self, prefix: Prefix, config: SearchConfig) -> GenerationOutput:
        """Find each question's most probable sequences, or score those that `config` forces."""
        prefix = self.add_answer_scores(prefix)
        if self.can_use(FastPath.PACKED_SEARCH, "decoder"):
            head = self.fast_paths.shortlist_head
            return generation.search_packed(self.decoder, prefix, config, head)
        embeddings, mask = prefix.to_padded().to_left_padded()
        score_processors = prefix.logits_processors(config.sequences_per_prompt)
        eos_ids = {"eos_token_id": config.eos_token_ids[0], "pad_token_id": config.eos_token_ids[0]}

        def generate_tokens(processors: list[Any], **options: Any) -> Any:
            return self.decoder.generate(
                inputs_embeds=embeddings,
                attention_mask=mask.long(),
                generation_config=GenerationConfig(**eos_ids, **options),
                logits_processor=[*score_processors, *processors],
            )

        with force_fp32(self.decoder.get_output_embeddings()):
            return run_search(config, generate_tokens, embeddings.device)

    @property
    def has_probabilities(self) -> bool:
        return not find_override(self, "answer", "generate")

    @property
    def search_config(self) -> SearchConfig:
        answers = self.preprocessor.answers
        return SearchConfig(
            answers.max_tokens, [answers.tokenizer.eos_token_id], self.options.beams
        )

    @property
    def answer_ranker(self) -> AnswerRanker:
        answers = self.preprocessor.answers
        return AnswerRanker(
            answers.tokenizer,
            [" {}"],
            answers.max_tokens,
            normalize_text=build_spelling_mapper(self.training_answers),
            calibration=self.calibration,
        )

    # Fast paths

    def enable_fast_paths(
        self,
        hardware: Hardware,
        *,
        training: bool = False,
        cuda_graphs: bool = False,
        compiled: bool = False,
    ) -> None:
        """Enable each fast path that gives the plain code's results on a probe batch."""
        self.fast_paths = FastPaths(hardware, compiled=compiled)
        paths = filter_equivalent_paths(self, list_supported_paths(hardware), training=training)
        if paths and cuda_graphs:
            paths.append(FastPath.CUDA_GRAPHS)
        self.fast_paths.select(self, paths)

    def disable_fast_paths(self) -> None:
        self.fast_paths.select(self, [])

    def cast_weights_for_inference(self) -> None:
        """Cast the linear weights to the autocast dtype in place. This is irreversible."""
        hardware, fast_paths = self.fast_paths.hardware, self.fast_paths
        if not (hardware and FastPath.CAST_WEIGHTS in fast_paths.enabled):
            return
        if type(self.fusion) in BUILTIN_FUSIONS:
            cast_linear_weights(self.fusion, hardware)
        for role in self.options.roles:
            if self.can_use(FastPath.CAST_WEIGHTS, role):
                cast_linear_weights(getattr(self, role).base_model, hardware)
        if self.can_use(FastPath.SHORTLIST_HEAD, "decoder"):
            fast_paths.shortlist_head = ShortlistHead(self.decoder.lm_head.weight.detach())

    def can_use(self, path: FastPath, role: str) -> bool:
        """Whether `path` is enabled, and would bypass no hook, wrapper or override."""
        return self.fast_paths.check(self, path, role)

    def _get_cached_features(self, encoder_input: object, role: str) -> list[Tensor] | None:
        if isinstance(encoder_input, CachedFeatures) and self.can_use(FastPath.FEATURE_CACHE, role):
            return [features.float() for features in encoder_input.features]
        return None

    # Setup for training

    def validate_for_training(self) -> None:
        if fusion := self._declared_fusion:
            fusion.validate_for_training(self)

    @torch.no_grad()
    def initialize_from_data(self, data: TrainingData) -> None:
        for module in self._declared_fusion, self.prefix_classifier:
            if module is not None:
                with set_eval_mode(self.to(data.hardware.device)):
                    module.initialize_from_data(self, data)

    def train(self, mode: bool = True) -> Self:
        """Frozen backbones stay in eval mode, so that their output is cacheable."""
        super().train(mode)
        for role in filter(self.is_frozen, self.options.roles):
            getattr(self, role).eval()
        return self

    def is_frozen(self, role: str) -> bool:
        return not any(weight.requires_grad for weight in getattr(self, role).parameters())

    def get_config(self, role: str) -> Any:
        """Return a backbone's config, even if a wrapper around it has none."""
        return getattr(getattr(self, role), "config", self.initial_configs[role])

    @property
    def answer_classifier(self) -> AnswerClassifier:
        return self.prefix_classifier or self.scoring_fusion

    @property
    def scoring_fusion(self) -> ScoringFusion:
        """The fusion with the answer classifier, which a subclass may have wrapped."""
        for module in self.fusion.modules():
            if isinstance(module, ScoringFusion):
                return module
        raise InputError(
            "The model has replaced the fusion that holds its answer classifier. Set another "
            "--model.fusion.kind, or --model.fusion.teacher null."
        )

    @property
    def _declared_fusion(self) -> Fusion | None:
        if self.options.fusion.builtin_class.has_scorer:
            return self.scoring_fusion
        return self.fusion if isinstance(self.fusion, Fusion) else None

    @property
    def answer_token_limit(self) -> int:
        """The largest `max_answer_tokens` that fits in the decoder after the prefix."""
        reserved = _MIN_QUESTION_TOKENS if self._prefix_includes_tokens else 0
        return min(self._free_position_count - reserved, MAX_ANSWER_TOKENS)

    def set_max_answer_tokens(self, max_tokens: int) -> None:
        """Also limit the questions' length, if their tokens share the decoder's positions."""
        if max_tokens > self.answer_token_limit:
            raise InputError(
                f"The decoder supports answers of {self.answer_token_limit} tokens, not "
                f"{max_tokens}. Lower --model.max_answer_tokens."
            )
        config = self.get_config("text")
        question_length = encoders.get_max_question_length(config)
        if self._prefix_includes_tokens:
            question_length = min(question_length, self._free_position_count - max_tokens)
        questions = replace(
            self.preprocessor.questions,
            max_tokens=question_length,
            fixed_length=encoders.get_fixed_length(config),
        )
        answers = replace(self.preprocessor.answers, max_tokens=max_tokens)
        self.options = replace(self.options, max_answer_tokens=max_tokens)
        self.preprocessor = replace(self.preprocessor, questions=questions, answers=answers)

    @property
    def _prefix_includes_tokens(self) -> bool:
        return getattr(self.fusion, "prefix_includes_tokens", False)

    @property
    def _free_position_count(self) -> int:
        """The number of decoder positions left for a question's tokens and its answer."""
        fusion = self.options.fusion
        image_token_count = fusion.grid**2 if self._prefix_includes_tokens else 0
        position_count = int(self.get_config("decoder").max_position_embeddings)
        return position_count - fusion.prefix_tokens - image_token_count

    def _configure_backbone(self, role: str) -> None:
        backbone, options = getattr(self, role), getattr(self.options, role)
        unused_names = {"mask_token"}  # DINOv2's, which would never get a gradient.
        if role == "vision" and not getattr(self.fusion, "uses_image_vector", True):
            unused_names |= encoders.get_pooling_layer_names(self.get_config(role))
        for name, weight in backbone.named_parameters():
            weight.requires_grad_(not options.frozen and unused_names.isdisjoint(name.split(".")))
        if self.options.gradient_checkpointing:
            backbone.gradient_checkpointing_enable({"use_reentrant": False})
            backbone.disable_input_require_grads()  # Only reentrant checkpointing needs that hook.
        if options.lora.r:
            add_lora(backbone, role, options.lora)

    # Creating, loading and saving

    @classmethod
    def from_backbones(cls, options: ModelOptions) -> Self:
        """Create a model with a new fusion. `options.class_path` may name a subclass."""
        model = create_model(cls, options)
        if fusion := model._declared_fusion:
            fusion.initialize_from_backbones(model)
        return model

    @classmethod
    def from_pretrained(cls, name: str | Path) -> Self:
        """Load a run, a checkpoint, an export or a hub id, on the CPU and in eval mode."""
        return load_model(cls, read_stored_model(resolve_model_path(name))).eval()

    def save_pretrained(self, folder: str | Path) -> None:
        """Write an export that loads offline. Other files in `folder` are preserved."""
        write_export(serialize_model(self), expand_user_path(folder))


def _get_token_ids(token_ids: Padded | CachedFeatures) -> Padded:
    return cast(Padded, token_ids.source) if isinstance(token_ids, CachedFeatures) else token_ids


@contextmanager
def force_fp32(head: nn.Module) -> Iterator[None]:
    """Run `head` without autocast. GPT-2's logits are near -100, where bf16's step is 0.5."""
    autocast = torch.autocast(next(head.parameters()).device.type, enabled=False)

    def disable_autocast(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        autocast.__enter__()
        return tuple(tensor.float() for tensor in args)

    def restore_autocast(*_: Any) -> None:
        autocast.__exit__(None, None, None)

    with (
        head.register_forward_pre_hook(disable_autocast, prepend=True),
        head.register_forward_hook(restore_autocast, always_call=True),
    ):
        yield
