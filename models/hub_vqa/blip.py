"""BLIP-VQA: the question encoder attends to the image, and the decoder attends to the question.

The fast path computes each image's cross-attention keys and values once for all its questions,
runs linear layers on unpadded tokens, and drops finished answers from the batch.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fusevqa.data.loader import make_loader
from fusevqa.errors import require_in_range
from fusevqa.evaluation.system import Answer, Context
from fusevqa.models.execution import generation
from fusevqa.models.fusion.tensors import Padded, compute_position_ids, copy_to_device
from fusevqa.models.hub_vqa.system import PretrainedSystem, VqaOptions, VqaStage
from fusevqa.models.ranking.decoding import GenerationOutput, SearchConfig, search_with_generate
from fusevqa.models.ranking.ranker import AnswerRanker, SearchBatch
from fusevqa.models.stage import ImagePrompts, preprocess_images


@dataclass(kw_only=True)
class BlipOptions(VqaOptions):
    max_new_tokens: int = 20


class BlipVqa(PretrainedSystem):
    def __init__(self, context: Context, model: BlipOptions) -> None:
        super().__init__(Blip(context, model))


class Blip(VqaStage):
    expected_model = "a BLIP model for VQA, such as Salesforce/blip-vqa-base"
    model_type = "blip"

    def __init__(self, context: Context, options: BlipOptions) -> None:
        super().__init__(context, options)
        require_in_range("model.max_new_tokens", options.max_new_tokens, 1, self.max_length)
        self.max_new_tokens = options.max_new_tokens
        self.ranker = AnswerRanker(
            self.tokenizer, ["{}"], max_choice_tokens=self.max_length, max_sequences=self.batch_size
        )

    def check_choices(self, choices: Collection[str]) -> None:
        self.ranker.check_choices(choices)

    @torch.inference_mode()
    def rank(
        self, requests: Sequence[ImagePrompts], choices: Iterator[Sequence[str]], top_k: int
    ) -> Iterator[list[Answer]]:
        if self.hardware.fast_paths:
            batches = self._iter_fast_batches(self.load(), requests)
        else:
            batches = self._iter_reference_batches(self.load(), requests)
        config = SearchConfig(self.max_new_tokens, [self.config.text_config.sep_token_id])
        yield from self.ranker.rank_batches(batches, config, choices, top_k)

    def _iter_reference_batches(
        self, model: Any, requests: Sequence[ImagePrompts]
    ) -> Iterator[SearchBatch]:
        """Call `generate` once per question, since in a batch its decoder attends to padding."""

        def search_question(inputs: Any, _: list[int], config: SearchConfig) -> GenerationOutput:
            return search_with_generate(model, inputs, config)

        for (request,), pixel_values in self._load_pixel_values(requests, batch_size=1):
            for token_ids in self.tokenize(request.prompts):
                input_ids = torch.tensor([token_ids], device=model.device)
                inputs = {"input_ids": input_ids, "pixel_values": pixel_values}
                yield SearchBatch(1, partial(search_question, inputs))

    def _iter_fast_batches(
        self, model: Any, requests: Sequence[ImagePrompts]
    ) -> Iterator[SearchBatch]:
        """Batch the decoder over many images, since one decoding step is very cheap."""
        decoder, bos_token_id = model.text_decoder, self.config.text_config.bos_token_id

        def search_questions(
            question_states: list[Tensor], indices: list[int], config: SearchConfig
        ) -> GenerationOutput:
            selected = [question_states[index] for index in indices]
            padded = Padded.from_flat(torch.cat(selected), np.array(list(map(len, selected))))
            cache = _DecoderCache(decoder.bert, padded, bos_token_id)
            return generation.search_with_cache(config, cache, decoder.cls)

        for batch in self.iter_token_batches(self._iter_question_states(model, requests), len):
            yield SearchBatch(len(batch), partial(search_questions, batch))

    def _iter_question_states(
        self, model: Any, requests: Sequence[ImagePrompts]
    ) -> Iterator[Tensor]:
        """Yield the text encoder's output for each question, [tokens, hidden_size]."""
        encoder = model.text_encoder
        for image_batch, pixel_values in self._load_pixel_values(requests, self.image_batch_size):
            patches = model.vision_model(pixel_values).last_hidden_state
            image_key_values = _project_cross_attention(encoder, patches)
            questions = [
                (image_index, token_ids)
                for image_index, request in enumerate(image_batch)
                for token_ids in self.tokenize(request.prompts)
            ]
            for batch in self.iter_token_batches(questions, lambda question: len(question[1])):
                image_indices, sequences = zip(*batch, strict=True)
                yield from _encode_questions(encoder, sequences, image_indices, image_key_values)

    def _load_pixel_values(
        self, requests: Sequence[ImagePrompts], batch_size: int
    ) -> Iterator[tuple[Sequence[ImagePrompts], Tensor]]:
        batches = list(batched(requests, batch_size))
        image_batches = [[request.image for request in batch] for batch in batches]
        preprocess = partial(preprocess_images, self.image_processor)
        loader = make_loader(image_batches, preprocess, self.hardware)
        for batch, inputs in zip(batches, loader, strict=True):
            yield batch, inputs["pixel_values"].to(self.hardware.device, self.dtype)


class _KeyValues(NamedTuple):
    """One attention layer's keys and values, both [sequences, heads, tokens, head_dim]."""

    keys: Tensor
    values: Tensor

    def select(self, rows: Tensor | slice) -> "_KeyValues":
        return _KeyValues(self.keys[rows], self.values[rows])


def _encode_questions(
    encoder: Any,
    token_ids: Sequence[Sequence[int]],
    image_indices: Sequence[int],
    image_key_values: Sequence[_KeyValues],
) -> Sequence[Tensor]:
    """Return [tokens, hidden_size] per question. `image_indices` must be sorted, without gaps."""
    device = image_key_values[0].keys.device
    questions = Padded.from_token_ids(token_ids)
    lengths, mask = questions.lengths, questions.mask.to(device)
    image_range = slice(image_indices[0], image_indices[-1] + 1)
    tokens_per_image = np.bincount(image_indices, lengths).astype(np.int64)[image_range]
    position_ids = copy_to_device(compute_position_ids(lengths), device)
    hidden = _embed_tokens(encoder, questions.unpadded().to(device), position_ids)
    for layer, layer_key_values in zip(encoder.encoder.layer, image_key_values, strict=True):
        key_values = _project_key_values(layer.attention, Padded.from_flat(hidden, lengths).values)
        hidden = _apply_attention(layer.attention, hidden, lengths, key_values, mask)
        # Queries are independent in cross-attention, so an image's questions form one sequence.
        key_values = layer_key_values.select(image_range)
        hidden = _apply_attention(layer.crossattention, hidden, tokens_per_image, key_values)
        hidden = layer.feed_forward_chunk(hidden)
    question_states: Sequence[Tensor] = hidden.split(lengths.tolist())
    return question_states


class _DecoderCache:
    """The decoder's cross-attention and self-attention cache, for unfinished answers only."""

    def __init__(self, decoder: Any, question_states: Padded, bos_token_id: int) -> None:
        self.decoder = decoder
        self.question_mask = question_states.mask
        self.cross_cache = _project_cross_attention(decoder, question_states.values)
        self.self_cache = [
            _KeyValues(keys[:, :, :0], values[:, :, :0]) for keys, values in self.cross_cache
        ]
        question_count, device = len(self.question_mask), self.question_mask.device
        self._decode_step(torch.full((question_count,), bos_token_id, device=device))

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        self.question_mask = self.question_mask[parents]
        self.cross_cache = [key_values.select(parents) for key_values in self.cross_cache]
        self.self_cache = [key_values.select(parents) for key_values in self.self_cache]
        self._decode_step(tokens)

    def _decode_step(self, token_ids: Tensor) -> None:
        position_ids = torch.full_like(token_ids, self.self_cache[0].keys.shape[2])
        hidden = _embed_tokens(self.decoder, token_ids, position_ids)
        lengths = np.ones(len(token_ids), dtype=np.int64)
        for index, layer in enumerate(self.decoder.encoder.layer):
            past = self.self_cache[index]
            keys, values = _project_key_values(layer.attention, hidden[:, None])
            self.self_cache[index] = _KeyValues(
                torch.cat([past.keys, keys], dim=2), torch.cat([past.values, values], dim=2)
            )
            hidden = _apply_attention(layer.attention, hidden, lengths, self.self_cache[index])
            hidden = _apply_attention(
                layer.crossattention, hidden, lengths, self.cross_cache[index], self.question_mask
            )
            hidden = layer.feed_forward_chunk(hidden)
        self.hidden: Tensor = hidden


def _embed_tokens(text_model: Any, token_ids: Tensor, position_ids: Tensor) -> Tensor:
    """Embed unpadded [tokens] as [tokens, hidden_size]."""
    embeddings: Tensor = text_model.embeddings(token_ids[None], position_ids[None])[0]
    return embeddings


def _project_cross_attention(text_model: Any, hidden: Tensor) -> list[_KeyValues]:
    """Project [sequences, tokens, hidden_size] to each layer's cross-attention keys and values."""
    return [_project_key_values(layer.crossattention, hidden) for layer in text_model.encoder.layer]


def _project_key_values(attention: Any, hidden: Tensor) -> _KeyValues:
    keys, values = attention.self.key(hidden), attention.self.value(hidden)
    return _KeyValues(_split_heads(attention, keys), _split_heads(attention, values))


def _apply_attention(
    attention: Any,
    hidden: Tensor,
    lengths: np.ndarray,
    key_values: _KeyValues,
    key_mask: Tensor | None = None,
) -> Tensor:
    """Run an attention block on unpadded [tokens, hidden_size].

    `lengths` is the number of consecutive query tokens for each sequence of `key_values`.
    """
    padded_queries = Padded.from_flat(attention.self.query(hidden), lengths).values
    queries = _split_heads(attention, padded_queries)
    mask = None if key_mask is None else key_mask[:, None, None]
    attended = functional.scaled_dot_product_attention(queries, *key_values, attn_mask=mask)
    merged = Padded(attended.transpose(1, 2).flatten(2), lengths).unpadded()
    output: Tensor = attention.output(merged, hidden)
    return output


def _split_heads(attention: Any, states: Tensor) -> Tensor:
    heads: Tensor = states.unflatten(-1, (attention.self.num_attention_heads, -1)).transpose(1, 2)
    return heads
