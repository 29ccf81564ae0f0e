"""The grounded fusion, which maps a `Grounding` to the prefix and the answer scores."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusevqa.errors import InputError
from fusevqa.models.execution.cpu_kernels import Dropout
from fusevqa.models.fusion.config import FusionOptions
from fusevqa.models.fusion.encoders import QuestionFeatures
from fusevqa.models.fusion.fusions.answer_scores import find_answers
from fusevqa.models.fusion.fusions.base import (
    FcRelu,
    SoftThresholds,
    Widths,
    compute_mean_and_scale,
    fit_layer_norm,
)
from fusevqa.models.fusion.fusions.classifier import AnswerScorer, ScoringFusion
from fusevqa.models.fusion.fusions.grounding import Grounding
from fusevqa.models.fusion.fusions.initialization import FusionInputs, TrainingData
from fusevqa.models.fusion.tensors import Padded, Prefix

if TYPE_CHECKING:
    from fusevqa.models.fusion.model import FusionModel

GENERIC_QUESTIONS = (
    *("what is this?", "what is in the picture?", "what color is it?", "what kind is it?"),
    *("what are they doing?", "what is on it?", "how many are there?"),
    *("how many are in the photo?", "is this one?", "is there any?", "is it?", "are they?"),
    *("does it have one?", "where is it?", "which one is it?", "why is it there?"),
)
"""They name no object, so their mean embedding is the component that all questions share. Unlike
the mean of the training questions, it lets all seeds and data sets use one feature cache."""
_VIEW_COUNT = 3
_RELEVANCE_QUANTILES = (1.0, 0.98, 0.92, 0.75, 0.5)
_THRESHOLD_COUNT = 16
_PRIOR_IMAGE_COUNT = 10


class GroundedFusion(ScoringFusion):
    requires_text_tower = True
    mean_question: Tensor
    """Subtracted from question embeddings, or all relevance maps would peak at the same patches."""

    def __init__(self, options: FusionOptions, widths: Widths) -> None:
        super().__init__(options, widths)
        width, similarity_count = widths.photo_vector, _VIEW_COUNT + len(_RELEVANCE_QUANTILES)
        self.photo_norm, self.tower_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.question_norm = nn.LayerNorm(widths.question_vector)
        self.image_dropout = Dropout(options.photo_dropout)
        self.question_dropout = Dropout(options.question_dropout)
        self.thresholds = SoftThresholds((similarity_count,), _THRESHOLD_COUNT)
        input_size = 2 * width + widths.question_vector + similarity_count * _THRESHOLD_COUNT
        self.fused = FcRelu(options, input_size, options.prefix_tokens, widths.decoder)
        self.scorer = AnswerScorer(options.listed_answers, options.hidden_size, _VIEW_COUNT, width)
        self.patch_scorer = (
            PatchScorer(options.hidden_size, width) if options.patch_scores else None
        )
        self.memory = NeighborMemory(options.memory, width) if options.memory else None
        self.register_buffer("mean_question", torch.zeros(width))

    def forward(
        self, photos: Grounding, questions: QuestionFeatures, photo_of_question: Tensor
    ) -> Prefix:
        if not isinstance(photos, Grounding):
            raise InputError(
                "The grounded fusion expects a Grounding. Call the model's `ground` before `fuse`."
            )
        views = photos.stack_views(photo_of_question)
        image = self.image_dropout(self.photo_norm(photos.attended[:, 0]))
        embeddings = self.tower_norm(photos.questions), self.question_norm(questions.vectors)
        question = self.question_dropout(torch.cat(embeddings, dim=-1))
        similarities = self.thresholds(_compute_similarities(views, photos))
        hidden = self.fused.compute_hidden(torch.cat([image, question, similarities], dim=-1))
        answer_scores = self.scorer(hidden, views, photos.token_ids)
        scores = answer_scores.scores
        if self.patch_scorer:
            answers = self.scorer.centered_embeddings
            scores = scores + self.patch_scorer(hidden, photos, photo_of_question, answers)
        if self.memory:
            scores = self.memory(photos.stack_pairs(photo_of_question), scores)
        tokens = Padded.from_dense(self.fused.project_to_prefix(hidden))
        return Prefix(tokens, answer_scores=answer_scores._replace(scores=scores))

    def embed_answers(self, model: "FusionModel", prompts: Padded) -> Tensor:
        return model.encode_with_tower(prompts)

    def get_classifier_layers(self) -> list[nn.Module | None]:
        norms = self.photo_norm, self.tower_norm, self.question_norm
        return [*norms, self.fused.fc, self.scorer, self.patch_scorer]

    def get_hidden_consumers(self) -> list[nn.Linear]:
        layers = super().get_hidden_consumers()
        if self.patch_scorer:
            layers += [self.patch_scorer.cue_weights, self.patch_scorer.gate]
        return layers

    @torch.no_grad()
    def initialize_from_backbones(self, model: "FusionModel") -> None:
        embeddings = model.encode_with_tower(model.preprocessor.prompts(GENERIC_QUESTIONS))
        self.mean_question.copy_(functional.normalize(embeddings).mean(dim=0))

    def initialize_from_data(self, model: "FusionModel", data: TrainingData) -> None:
        self.update_vocabulary(model, data)
        sample = data.encode_sample(model)
        if data.is_fine_tuning:
            self.recenter_views(sample)
        else:
            self.standardize(sample)
        if self.memory:
            self.memory.fill(*self._collect_memory_entries(model, data, len(self.memory.keys)))

    @torch.no_grad()
    def standardize(self, sample: Sequence[FusionInputs]) -> None:
        """Fit the normalization layers of a new fusion, whose vocabulary must be set."""
        columns = []
        for images, questions, photo_of_question in sample:
            views = images.stack_views(photo_of_question)
            similarities = _compute_similarities(views, images)
            columns.append((views, similarities, images.questions, questions.vectors))
        views, similarities, tower_embeddings, text_embeddings = map(
            torch.cat, zip(*columns, strict=True)
        )
        fit_layer_norm(self.photo_norm, views[:, 1])
        fit_layer_norm(self.tower_norm, tower_embeddings)
        fit_layer_norm(self.question_norm, text_embeddings)
        self.thresholds.fit(similarities)
        self.scorer.standardize(views)
        if self.patch_scorer:
            patches = torch.cat([images.patches.flatten(0, 1) for images, _, _ in sample])
            answers = self.scorer.centered_embeddings[self.scorer.is_occupied]
            self.patch_scorer.standardize(patches, answers)

    @torch.no_grad()
    def recenter_views(self, sample: Sequence[FusionInputs]) -> None:
        """Adapt to a new domain: if every image is an X-ray, matching "x-ray" is uninformative.

        The mean of very few images would cancel their content, so it is shrunk toward the old mean.
        """
        views = torch.cat([images.stack_views(indices) for images, _, indices in sample])
        image_count = sum(len(images.vectors) for images, _, _ in sample)
        self.scorer.update_view_means(views, image_count / (image_count + _PRIOR_IMAGE_COUNT))

    def _collect_memory_entries(
        self, model: "FusionModel", data: TrainingData, capacity: int
    ) -> tuple[Tensor, Tensor]:
        """Return the embedding pairs and labels of the first in-vocabulary training questions."""
        pairs, labels = [], []
        for inputs in data.iterate_first_epoch():
            images, _, photo_of_question = data.encode(model, inputs)
            assert inputs.answers
            answers = data.hardware.to_device(inputs.answers)
            is_in_vocabulary, indices = find_answers(answers, self.scorer.token_ids)
            pairs.append(images.stack_pairs(photo_of_question)[is_in_vocabulary])
            labels.append(indices[is_in_vocabulary])
            if sum(map(len, labels)) >= capacity:
                break
        return torch.cat(pairs)[:capacity].float(), torch.cat(labels)[:capacity]


def _compute_similarities(views: Tensor, grounding: Grounding) -> Tensor:
    """Return the question's similarity to each view, and quantiles of its relevance map."""
    last_index = grounding.maps.shape[1] - 1
    sorted_maps = grounding.maps.sort(dim=1).values
    quantiles = [sorted_maps[:, round(q * last_index), None] for q in _RELEVANCE_QUANTILES]
    view_similarities = functional.cosine_similarity(views, grounding.questions[:, None], dim=-1)
    return torch.cat([view_similarities, *quantiles], dim=1)


class PatchScorer(nn.Module):
    """Scores each answer against the patches that a learned spatial attention selects.

    The relevance map peaks at the object that a question names, but the answer to "What is left of
    the sink?" is at an offset from it.
    """

    # Gaussian kernels around the map's peaks, as (x offset, y offset, sigma) on a 14 x 14 grid.
    KERNELS = (
        *((0, 0, 1.5), (-3, 0, 1.5), (3, 0, 1.5), (0, -2.5, 1.5), (0, 2.5, 1.5)),
        *((-6, 0, 3), (6, 0, 3), (0, -5, 3), (0, 5, 3)),
    )
    CUE_COUNT = len(KERNELS) + 5  # The map itself, and four features of the absolute position.
    INVERSE_TEMPERATURE, INITIAL_GATE = 2.0, 0.5

    mean_patch: Tensor
    cosine_scale: Tensor

    def __init__(self, hidden_size: int, width: int) -> None:
        super().__init__()
        self.cue_weights = nn.Linear(hidden_size, self.CUE_COUNT)
        self.gate = nn.Linear(hidden_size, 1)
        for weight in (*self.cue_weights.parameters(), self.gate.weight):
            nn.init.zeros_(weight)
        nn.init.constant_(self.gate.bias, self.INITIAL_GATE)
        self.register_buffer("mean_patch", torch.zeros(width))
        self.register_buffer("cosine_scale", torch.ones(()))

    def forward(
        self, hidden: Tensor, grounding: Grounding, photo_of_question: Tensor, answers: Tensor
    ) -> Tensor:
        """`answers` is [answers, width]. Returns [questions, answers]."""
        weights, gate = self.cue_weights(hidden).float(), self.gate(hidden).float()
        patches, beta = grounding.patches - self.mean_patch, self.INVERSE_TEMPERATURE
        similarities = (patches @ answers.T).float() * self.cosine_scale
        with torch.autocast(hidden.device.type, enabled=False):  # The exponentials overflow fp16.
            cues = self.compute_cues(grounding.maps.float())
            attention = (weights[:, None] @ cues).softmax(dim=-1)
            # An attention-weighted log-sum-exp, since a small object covers only a few patches.
            maxima = similarities.amax(dim=1, keepdim=True)
            evidence = (beta * (similarities - maxima)).exp().index_select(0, photo_of_question)
            pooled = (attention @ evidence).clamp(min=1e-30).log()
            pooled = pooled + beta * maxima.index_select(0, photo_of_question)
        return torch.mul(gate, pooled[:, 0])

    @classmethod
    def compute_cues(cls, maps: Tensor) -> Tensor:
        """Return the spatial features of each patch: [questions, CUE_COUNT, patches]."""
        side = math.isqrt(maps.shape[1])
        coordinates = (torch.arange(side, device=maps.device) + 0.5) * 14 / side - 7
        y, x = torch.cartesian_prod(coordinates, coordinates).T
        kernels = torch.stack(  # [kernels, source patch, target patch]
            [
                ((x - x[:, None] - dx) ** 2 + (y - y[:, None] - dy) ** 2) / (-2 * sigma**2)
                for dx, dy, sigma in cls.KERNELS
            ]
        ).exp()
        z_scores = functional.layer_norm(maps, maps.shape[1:], eps=1e-8)
        proximity = torch.einsum("qs,kst->qkt", (2 * z_scores).softmax(dim=1), kernels)
        proximity = functional.layer_norm((proximity + 0.01).log(), maps.shape[1:])
        position = torch.stack([x, y, x.abs() - 3.5, y.abs() - 3.5]) / 4
        return torch.cat([proximity, z_scores[:, None], position.expand(len(maps), -1, -1)], dim=1)

    @torch.no_grad()
    def standardize(self, patches: Tensor, answers: Tensor) -> None:
        """Fit the statistics to a sample of `patches`: [patches, width]."""
        self.mean_patch.copy_(patches.mean(dim=0))
        std = ((patches - self.mean_patch) @ answers.T).std(correction=0)
        self.cosine_scale.copy_(1 / std.clamp(min=0.003))


class NeighborMemory(nn.Module):
    """Raises each answer's score by the similarity of its nearest stored image-question pair.

    It is for test questions about the training images: a few epochs of gradient descent do not
    memorize the answers for each image.
    """

    # Selected on held-out training questions of VQA-RAD.
    IMAGE_DECAY, QUESTION_DECAY, MAX_BONUS = 8.0, 2.0, 30.0

    keys: Tensor
    places: Tensor
    """The vocabulary index of each stored pair's answer."""
    is_filled: Tensor
    mean: Tensor
    scale: Tensor

    def __init__(self, capacity: int, width: int) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(capacity, 2, width))
        self.register_buffer("places", torch.zeros(capacity, dtype=torch.long))
        self.register_buffer("is_filled", torch.zeros(capacity))
        self.register_buffer("mean", torch.zeros(2, width))
        self.register_buffer("scale", torch.ones(2, width))

    def forward(self, pairs: Tensor, scores: Tensor) -> Tensor:
        """`pairs` is [questions, 2, width], from `Grounding.stack_pairs`."""
        if self.training:  # Each question would retrieve itself, leaving nothing to learn.
            return scores
        with torch.autocast(scores.device.type, enabled=False):
            cosines = torch.einsum("qvw,kvw->vqk", self._compute_keys(pairs), self.keys)
        image_distances, question_distances = 1 - cosines
        exponents = -self.IMAGE_DECAY * image_distances - self.QUESTION_DECAY * question_distances
        similarities = exponents.exp() * self.is_filled
        labels = self.places.expand_as(similarities)
        maxima = torch.zeros_like(scores).scatter_reduce(1, labels, similarities, "amax")
        return scores + self.MAX_BONUS * maxima

    @torch.no_grad()
    def fill(self, pairs: Tensor, labels: Tensor) -> None:
        """Replace the contents with `pairs` and the vocabulary indices of their answers."""
        count, (mean, scale) = len(labels), compute_mean_and_scale(pairs)
        self.mean.copy_(mean)
        self.scale.copy_(scale)
        self.keys.zero_()[:count] = self._compute_keys(pairs)
        self.places.zero_()[:count] = labels
        self.is_filled.zero_()[:count] = 1

    def _compute_keys(self, pairs: Tensor) -> Tensor:
        return functional.normalize((pairs.float() - self.mean) * self.scale, dim=-1)
