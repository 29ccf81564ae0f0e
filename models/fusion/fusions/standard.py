"""The fusions of separate image and text encoders: all but the grounded one."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusevqa.errors import InputError
from fusevqa.models.execution.cpu_kernels import Dropout
from fusevqa.models.fusion.config import FusionOptions
from fusevqa.models.fusion.encoders import ImageFeatures, QuestionFeatures
from fusevqa.models.fusion.fusions.alignment import (
    TEACHER_WIDTH,
    Alignment,
    RidgeMap,
    Teacher,
    to_teacher_space,
    validate_teacher,
)
from fusevqa.models.fusion.fusions.base import (
    FcRelu,
    Fusion,
    SoftThresholds,
    Widths,
    fit_layer_norm,
)
from fusevqa.models.fusion.fusions.classifier import (
    AnswerScorer,
    ScoringFusion,
    build_vocabulary_entries,
    format_answer_prompts,
)
from fusevqa.models.fusion.fusions.initialization import (
    TrainingData,
    concat_embeddings,
    list_most_frequent_answers,
)
from fusevqa.models.fusion.tensors import Padded, Prefix

if TYPE_CHECKING:
    from fusevqa.models.fusion.model import FusionModel

_MATCH_WIDTH = 64
_ATTENTION_WIDTH, _HEAD_WIDTH = 256, 64
_ANSWER_RIDGE_PENALTY = 10.0


class PooledFusion(Fusion):
    """Concatenates one embedding from each encoder. Most fusions here extend this one."""

    uses_image_tokens = False

    def __init__(self, options: FusionOptions, widths: Widths, extra_size: int = 0) -> None:
        """`extra_size` is the total size of the `extra` features that a subclass gives `fuse`."""
        super().__init__(options, widths)
        image_size, question_size = widths.photo_vector, widths.question_vector
        if options.match and image_size != question_size:
            raise InputError(
                f"--model.fusion.match needs embeddings of one size, but the image's has "
                f"{image_size} features and the question's has {question_size}. Use one SigLIP or "
                "CLIP model for both encoders, or set --model.fusion.match false."
            )
        # The encoders' outputs differ in scale, and the larger one would dominate.
        self.photo_norm = nn.LayerNorm(image_size)
        self.question_norm = nn.LayerNorm(question_size)
        self.image_dropout = Dropout(options.photo_dropout)
        self.question_dropout = Dropout(options.question_dropout)
        self.alignment = Alignment(image_size, question_size) if options.teacher else None
        self.match = SoftThresholds((), _MATCH_WIDTH) if options.match or options.teacher else None
        self.product = (
            BilinearProduct(image_size, question_size, options.product) if options.product else None
        )
        input_size = image_size + question_size + options.product + extra_size
        input_size += _MATCH_WIDTH if self.match else 0
        self.fused = FcRelu(options, input_size, options.prefix_tokens, widths.decoder)

    def forward(
        self, photos: ImageFeatures, questions: QuestionFeatures, photo_of_question: Tensor
    ) -> Tensor | Prefix:
        return self.fuse(photos.vectors, questions.vectors, photo_of_question)

    def fuse(
        self, images: Tensor, questions: Tensor, photo_of_question: Tensor, *extra: Tensor
    ) -> Tensor:
        """Map the embeddings to [questions, prefix tokens, decoder width]."""
        features = self.concat_features(images, questions, photo_of_question, *extra)
        prefix: Tensor = self.fused(features)
        return prefix

    def concat_features(
        self, images: Tensor, questions: Tensor, photo_of_question: Tensor, *extra: Tensor
    ) -> Tensor:
        """Return the input of the FC+ReLU layer: [questions, input size]."""
        image = self.photo_norm(images).index_select(0, photo_of_question)
        question = self.question_norm(questions)
        pair = image, question
        if self.alignment:
            pair = self.alignment(images.index_select(0, photo_of_question), questions)
        match = [self.match(functional.cosine_similarity(*pair))] if self.match else []
        image, question = self.image_dropout(image), self.question_dropout(question)
        product = [self.product(image, question)] if self.product else []
        return torch.cat([image, question, *match, *product, *extra], dim=-1)

    @property
    def needs_alignment(self) -> bool:
        """True for a new fusion with a teacher, which a run with --init_from may have too."""
        return isinstance(self.alignment, Alignment) and not self.alignment.is_fitted

    def validate_for_training(self, model: "FusionModel") -> None:
        if self.alignment:
            validate_teacher(model.options, needs_alignment=self.needs_alignment)

    def initialize_from_data(self, model: "FusionModel", data: TrainingData) -> None:
        is_new = self.needs_alignment or not data.is_fine_tuning
        if self.needs_alignment:
            self.fit_to_teacher(model, data, Teacher(data.options.fusion, data.hardware))
        if isinstance(self, ScoringFusion):
            self.update_vocabulary(model, data)
        if is_new:
            self.standardize(*concat_embeddings(data.encode_sample(model)))

    def fit_to_teacher(self, model: "FusionModel", data: TrainingData, teacher: Teacher) -> None:
        assert self.alignment
        self.alignment.fit(model, data, teacher)

    @torch.no_grad()
    def standardize(self, images: Tensor, questions: Tensor) -> None:
        """Fit the normalization layers to a sample of paired embeddings."""
        fit_layer_norm(self.photo_norm, images)
        fit_layer_norm(self.question_norm, questions)
        if isinstance(self.match, SoftThresholds):
            pair = self.photo_norm(images), self.question_norm(questions)
            if self.alignment:
                pair = self.alignment(images, questions)
            self.match.fit(functional.cosine_similarity(*pair))


class TeacherAlignedFusion(PooledFusion, ScoringFusion):
    """The pooled fusion with an answer classifier in the teacher's embedding space."""

    uses_image_tokens = False
    alignment: Alignment

    def __init__(self, options: FusionOptions, widths: Widths) -> None:
        super().__init__(options, widths)
        self.scorer = AnswerScorer(options.listed_answers, options.hidden_size, 1, TEACHER_WIDTH)
        self.answer_map = RidgeMap(widths.question_vector)
        """Approximates the teacher's text tower, for answers added after the teacher is gone."""

    def forward(
        self, photos: ImageFeatures, questions: QuestionFeatures, photo_of_question: Tensor
    ) -> Prefix:
        features = self.concat_features(photos.vectors, questions.vectors, photo_of_question)
        hidden = self.fused.compute_hidden(features)
        views = self._compute_views(photos.vectors).index_select(0, photo_of_question)
        scores = self.scorer(hidden, views, None)
        return Prefix(Padded.from_dense(self.fused.project_to_prefix(hidden)), answer_scores=scores)

    def embed_answers(self, model: "FusionModel", prompts: Padded) -> Tensor:
        return self.answer_map.forward(model.encode_questions(prompts).vectors)

    def get_classifier_layers(self) -> list[nn.Module | None]:
        return [self.photo_norm, self.question_norm, self.product, self.fused.fc, self.scorer]

    def fit_to_teacher(self, model: "FusionModel", data: TrainingData, teacher: Teacher) -> None:
        super().fit_to_teacher(model, data, teacher)
        answers = list_most_frequent_answers(data.split, self.scorer.capacity)
        prompts = format_answer_prompts(answers)
        targets = teacher.embed_texts(prompts)
        embeddings = data.embed_prompts(
            model, prompts, lambda ids: model.encode_questions(ids).vectors
        )
        self.answer_map.fit(embeddings, targets, _ANSWER_RIDGE_PENALTY)
        self.scorer.add_answers(
            build_vocabulary_entries(answers, to_teacher_space(targets), model.preprocessor)
        )

    def standardize(self, images: Tensor, questions: Tensor) -> None:
        super().standardize(images, questions)
        self.scorer.standardize(self._compute_views(images))

    def _compute_views(self, images: Tensor) -> Tensor:
        return self.alignment.photo.project_centered(images)[:, None]


class TokenFusion(PooledFusion):
    """Also puts every image token and text token in the prefix, for the decoder to attend to."""

    prefix_includes_tokens = True

    def __init__(self, options: FusionOptions, widths: Widths) -> None:
        super().__init__(options, widths)
        self.image_projection, self.text_projection = (
            nn.Sequential(nn.LayerNorm(width), FcRelu(options, width, 1, widths.decoder))
            for width in (widths.image_token, widths.text_token)
        )

    def forward(
        self, photos: ImageFeatures, questions: QuestionFeatures, photo_of_question: Tensor
    ) -> Prefix:
        fused = self.fuse(photos.vectors, questions.vectors, photo_of_question)
        image_tokens = self.image_projection(photos.tokens).squeeze(-2)
        text_tokens = self.text_projection(questions.tokens.unpadded()).squeeze(-2)
        text = Padded.from_flat(text_tokens, questions.tokens.lengths)
        return Prefix(text.concat(Padded.from_dense(fused)), shared=image_tokens)


class AttentionFusion(Fusion):
    """Pools the image tokens by one attention head, whose query is the question embedding."""

    uses_image_vector = False

    def __init__(self, options: FusionOptions, widths: Widths) -> None:
        super().__init__(options, widths)
        image_size, question_size = widths.image_token, widths.question_vector
        self.image_norm, self.question_norm = nn.LayerNorm(image_size), nn.LayerNorm(question_size)
        self.image_dropout = Dropout(options.photo_dropout)
        self.question_dropout = Dropout(options.question_dropout)
        self.key = nn.Linear(image_size, _HEAD_WIDTH, bias=False)
        self.positions = nn.Parameter(0.1 * torch.randn(options.grid**2, _HEAD_WIDTH))
        self.query = nn.Linear(question_size, _HEAD_WIDTH)
        for weight in self.query.parameters():  # Training starts from mean pooling.
            nn.init.zeros_(weight)
        input_size = image_size + question_size
        self.fused = FcRelu(options, input_size, options.prefix_tokens, widths.decoder)

    def forward(
        self, photos: ImageFeatures, questions: QuestionFeatures, photo_of_question: Tensor
    ) -> Tensor:
        tokens = self.image_norm(photos.tokens)
        question = self.question_dropout(self.question_norm(questions.vectors))
        keys = (self.key(tokens) + self.positions).index_select(0, photo_of_question)
        logits = self.query(question)[:, None] @ keys.mT * _HEAD_WIDTH**-0.5
        image = (logits.softmax(dim=-1) @ tokens.index_select(0, photo_of_question))[:, 0]
        prefix: Tensor = self.fused(torch.cat([self.image_dropout(image), question], dim=-1))
        return prefix

    def initialize_from_data(self, model: "FusionModel", data: TrainingData) -> None:
        if not data.is_fine_tuning:
            sample = data.encode_sample(model)
            tokens = [images.tokens.flatten(0, 1) for images, _, _ in sample]
            fit_layer_norm(self.image_norm, torch.cat(tokens))
            fit_layer_norm(self.question_norm, concat_embeddings(sample)[1])


class CrossAttentionFusion(PooledFusion):
    """The text tokens attend to the image tokens, and their mean is an extra FC+ReLU input."""

    def __init__(self, options: FusionOptions, widths: Widths) -> None:
        width = _ATTENTION_WIDTH
        super().__init__(options, widths, extra_size=width)
        self.image_projection, self.text_projection = (
            nn.Sequential(nn.LayerNorm(token_width), nn.Linear(token_width, width))
            for token_width in (widths.image_token, widths.text_token)
        )
        self.positions = nn.Parameter(0.1 * torch.randn(options.grid**2, width))
        self.layers = nn.ModuleList(CrossAttentionLayer(width, options.dropout) for _ in range(2))
        self.attended_norm = nn.LayerNorm(width)

    def forward(
        self, photos: ImageFeatures, questions: QuestionFeatures, photo_of_question: Tensor
    ) -> Tensor:
        image_tokens = self.image_projection(photos.tokens) + self.positions
        projected = self.text_projection(questions.tokens.unpadded()).float()
        text = Padded.from_flat(projected, questions.tokens.lengths)
        text_tokens, mask = text.values, text.mask[..., None]
        for layer in self.layers:
            text_tokens = layer(text_tokens, image_tokens, photo_of_question)
        attended = self.attended_norm((text_tokens * mask).sum(dim=1) / mask.sum(dim=1))
        return self.fuse(photos.vectors, questions.vectors, photo_of_question, attended)


class CrossAttentionLayer(nn.Module):
    """Computes keys and values once per image, where `nn.MultiheadAttention` would per question."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.key_value = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )
        self.dropout = Dropout(dropout)

    def forward(self, text: Tensor, image: Tensor, photo_of_question: Tensor) -> Tensor:
        key, value = self.key_value(image).index_select(0, photo_of_question).chunk(2, dim=-1)
        heads = (
            tensor.unflatten(-1, (-1, _HEAD_WIDTH)).transpose(1, 2)
            for tensor in (self.query(text), key, value)
        )
        attended = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        text = text + self.dropout(self.output(attended))
        output: Tensor = text + self.dropout(self.feed_forward(text))
        return output


class BilinearProduct(nn.Module):
    """Low-rank bilinear pooling, which can learn whether two unaligned embeddings agree.

    Given only their concatenation, FC+ReLU memorizes the training images before it learns that.
    """

    def __init__(self, image_size: int, question_size: int, output_size: int) -> None:
        super().__init__()
        self.photo = nn.Linear(image_size, output_size)
        self.question = nn.Linear(question_size, output_size)

    def forward(self, images: Tensor, questions: Tensor) -> Tensor:
        product: Tensor = self.photo(images) * self.question(questions)
        return product
