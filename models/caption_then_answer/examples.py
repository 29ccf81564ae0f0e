"""Retrieves in-context examples: the training questions nearest to a query in CLIP or SigLIP."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel

from fusevqa.data.batches import ImageQuestion
from fusevqa.data.cache import JsonCache
from fusevqa.data.images import ImageRef
from fusevqa.data.metrics.vqa import get_majority_answer
from fusevqa.devices import distributed
from fusevqa.errors import InputError, require_in_range
from fusevqa.evaluation.system import Context
from fusevqa.models.execution.cpu_kernels import cast_linear_weights, use_cpu_attention
from fusevqa.models.fusion import towers
from fusevqa.models.fusion.backbones import load_backbone, load_backbone_config, load_preprocessor
from fusevqa.models.fusion.preprocessing import ImagePreprocessor, QuestionPreprocessor
from fusevqa.models.stage import Stage, require_placeholders

MAX_SHOTS = 16
# 134 MB in fp32. With temporaries, the search needs about 600 MB for any number of candidates.
_MAX_SCORES_PER_CHUNK = 2**25


@dataclass(kw_only=True)
class ExampleOptions:
    shots: int = 0
    by: Literal["question", "question_and_photo"] = "question_and_photo"
    """The embeddings whose cosine similarity ranks the examples. Two similarities are averaged."""
    name: str = "openai/clip-vit-base-patch16"
    """The hub id or directory of a CLIP or SigLIP model."""
    prompt: str = "Context: {caption}\nQuestion: {question}\nShort Answer: {answer}\n\n"

    def __post_init__(self) -> None:
        require_in_range("examples.shots", self.shots, 0, MAX_SHOTS)
        require_placeholders("examples.prompt", self.prompt, "answer", ["caption", "question"])


class Example(NamedTuple):
    image: ImageRef
    question: str
    answer: str


class EmbeddingTable(NamedTuple):
    vectors: Tensor
    """[unique items, dim] unit vectors. Equal items share a row, so their scores tie exactly."""
    item_rows: Tensor
    """[candidates + queries]. Each item's row in `vectors`."""


class ExampleRetriever(Stage):
    """Embeds with frozen encoders, through the same feature cache as the fusion model."""

    expected_model = "a CLIP or SigLIP model, such as openai/clip-vit-base-patch16"

    def __init__(self, context: Context, options: ExampleOptions) -> None:
        super().__init__(context, "examples.name", options)
        self.options = options
        self.vision_config = load_backbone_config("vision", self.name)
        self.text_config = load_backbone_config("text", self.name)
        self.image_preprocessor = ImagePreprocessor(load_preprocessor("vision", self.name))
        self.question_preprocessor = QuestionPreprocessor.from_config(
            load_preprocessor("text", self.name), self.text_config, lower_case=False
        )
        self.train_split = context.training_split
        self.description["training_digest"] = self.train_split.compute_digest()

    def get_auto_class(self) -> Any:
        return AutoModel if self.config.model_type in ("clip", "siglip") else None

    def retrieve(self, queries: Sequence[ImageQuestion]) -> list[list[Example]]:
        """Return each query's examples. The nearest is last, next to the query in the prompt."""
        # The cache always holds MAX_SHOTS neighbors, so changing `shots` needs no new search.
        cache = self.open_cache(
            JsonCache,
            "examples",
            [ExampleRetriever, find_nearest_neighbors, _factorize],
            by=self.options.by,
            training=self.description["training_digest"],
        )
        cache.fill(queries, self._search_neighbors, "Retrieving examples", "questions")
        shots = self.options.shots
        neighbor_ids = [list(cache[query])[:shots] for query in queries]
        if (min_count := min(map(len, neighbor_ids), default=shots)) < shots:
            raise InputError(
                f"The train split has only {min_count} questions about other images. "
                "Lower examples.shots."
            )
        examples = self._load_examples(set().union(*neighbor_ids))
        return [[examples[question_id] for question_id in reversed(ids)] for ids in neighbor_ids]

    def embed_rank_shard(self) -> None:
        """Fill the feature cache with this rank's shard of the train split."""
        if questions := distributed.get_rank_shard(self.train_split.list_unique("question")):
            self.embed_questions(questions)
        uses_images = self.options.by == "question_and_photo"
        if uses_images and (images := distributed.get_rank_shard(self.train_split.get_images())):
            self.embed_images(images)

    def embed_images(self, images: Sequence[ImageRef]) -> Tensor:
        tower = partial(self._load_encoder, "vision"), self.vision_config, self.image_preprocessor
        vectors = towers.embed_images(images, *tower, self.hardware, self.description["revision"])
        return functional.normalize(vectors.float())

    def embed_questions(self, questions: Sequence[str]) -> Tensor:
        tower = partial(self._load_encoder, "text"), self.text_config, self.question_preprocessor
        vectors = towers.embed_texts(questions, *tower, self.hardware, self.description["revision"])
        return functional.normalize(vectors.float())

    def _load_encoder(self, role: str) -> Any:
        encoder = self._load_or_reuse(role, lambda: load_backbone(role, self.name).model)
        if self.hardware.fast_paths:
            cast_linear_weights(encoder, self.hardware)
            use_cpu_attention(encoder, self.hardware)
        return encoder.to(self.hardware.device)

    def _search_neighbors(self, queries: list[ImageQuestion]) -> Iterator[dict[str, str]]:
        """Yield `{question_id: question}` of each query's neighbors, the nearest first."""
        split = self.train_split
        question_ids, questions = split.get_column("question_id"), split.get_column("question")
        train_images = split.get_images()
        # Candidates and queries are indexed together, and copies of a file form one group.
        images = [train_images[index] for index in split.photo_of_question]
        images += [query.image for query in queries]
        _, group_ids = _factorize([image.file_digest for image in images])

        texts, text_rows = _factorize([*questions, *(query.question for query in queries)])
        tables = [EmbeddingTable(self.embed_questions(texts), text_rows)]
        if self.options.by == "question_and_photo":
            digests, image_rows = _factorize([image.digest for image in images])
            images_by_digest = {image.digest: image for image in images}
            vectors = self.embed_images([images_by_digest[digest] for digest in digests])
            tables.append(EmbeddingTable(vectors, image_rows))
        device = self.hardware.device
        for rows in find_nearest_neighbors(tables, group_ids, len(questions), MAX_SHOTS, device):
            yield {question_ids[row]: questions[row] for row in rows}

    def _load_examples(self, question_ids: set[str]) -> dict[str, Example]:
        split = self.train_split
        images = split.get_images()
        columns = map(split.get_column, ("question_id", "question", "references"))
        return {
            question_id: Example(images[image_index], question, get_majority_answer(references))
            for question_id, question, references, image_index in zip(
                *columns, split.photo_of_question, strict=True
            )
            if question_id in question_ids
        }


def find_nearest_neighbors(
    tables: Sequence[EmbeddingTable],
    group_ids: Tensor,
    candidate_count: int,
    top_k: int,
    device: torch.device,
) -> Iterator[list[int]]:
    """Yield each query's `top_k` candidates outside its group, by the sum of cosine similarities.

    The first `candidate_count` items are the candidates, and the rest are the queries. The search
    is exact, and ties go to the lower index.
    """
    tables = [EmbeddingTable(vectors.to(device), rows.to(device)) for vectors, rows in tables]
    group_ids = group_ids.to(device)
    chunk_size = max(_MAX_SCORES_PER_CHUNK // candidate_count, 1)
    for start in range(candidate_count, len(group_ids), chunk_size):
        queries = slice(start, start + chunk_size)
        similarities = (
            (vectors[rows[queries]] @ vectors.T).index_select(1, rows[:candidate_count])
            for vectors, rows in tables
        )
        scores = next(similarities)  # [queries, candidates]
        for similarity in similarities:
            scores += similarity
        scores.masked_fill_(group_ids[queries, None] == group_ids[:candidate_count], -torch.inf)
        # `topk` breaks ties arbitrarily, so it only sets a threshold. The clamp excludes -inf.
        kth_scores = scores.topk(min(top_k, candidate_count)).values[:, -1]
        for row, threshold in zip(scores, kth_scores.clamp(min=-len(tables) - 1), strict=True):
            indices = (row >= threshold).nonzero()[:, 0]
            yield indices[row[indices].argsort(descending=True, stable=True)[:top_k]].tolist()


def _factorize(values: Sequence[str]) -> tuple[list[str], Tensor]:
    """Return the unique values in order of first appearance, and each value's index among them."""
    indices_by_value: dict[str, int] = {}
    indices = [indices_by_value.setdefault(value, len(indices_by_value)) for value in values]
    return list(indices_by_value), torch.tensor(indices)
