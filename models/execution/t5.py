"""Fast T5 decoding: it encodes no padding, and computes no cross-attention keys or values."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers.activations import NewGELUActivation

from fusevqa.models.execution.generation import search_with_cache
from fusevqa.models.ranking.decoding import GenerationOutput, SearchConfig


def search_t5(model: Any, inputs: Any, search_config: SearchConfig) -> GenerationOutput:
    for block in model.encoder.block:
        if isinstance((dense := block.layer[-1].DenseReluDense).act, NewGELUActivation):
            dense.act = nn.GELU("tanh")  # The same function, fused.
    if model.device.type == "cpu":
        encoded = _encode_unpadded(model, **inputs)
    else:
        encoded = model.encoder(**inputs).last_hidden_state
    cache = _T5Cache(model, encoded, inputs["attention_mask"].bool())
    return search_with_cache(search_config, cache, model.lm_head)


def _encode_unpadded(model: Any, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    """Batch the prompts by length. On a CPU, avoiding padding saves more than large batches do."""
    lengths = attention_mask.sum(dim=1)
    rows: dict[int, Tensor] = {}
    for length in lengths.unique().tolist():
        indices = (lengths == length).nonzero()[:, 0]
        encoded = model.encoder(input_ids=input_ids[indices, :length]).last_hidden_state
        rows.update(zip(indices.tolist(), encoded, strict=True))
    return pad_sequence([rows[row] for row in sorted(rows)], batch_first=True)


class _T5Cache:
    """Each active sequence's encoded prompt, and its self-attention keys and values."""

    def __init__(self, model: Any, encoded: Tensor, prompt_mask: Tensor) -> None:
        config = model.config
        self.decoder, self.encoded, self.prompt_mask = model.decoder, encoded, prompt_mask
        self.scale = config.d_model**-0.5 if config.scale_decoder_outputs else 1.0
        # [sequences, layers, keys and values, heads, tokens, head width]
        self.past = encoded.new_empty(
            len(encoded), len(self.decoder.block), 2, config.num_heads, 0, config.d_kv
        )
        start = model.generation_config.decoder_start_token_id
        self._run_step(torch.full((len(encoded),), start, device=encoded.device))

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        self.encoded, self.prompt_mask = self.encoded[parents], self.prompt_mask[parents]
        self.past = self.past[parents]
        self._run_step(tokens)

    def _run_step(self, tokens: Tensor) -> None:
        step, blocks = self.past.shape[4], self.decoder.block
        self.past = functional.pad(self.past, (0, 0, 0, 1))
        bias = blocks[0].layer[0].SelfAttention.compute_bias(1, step + 1, past_seen_tokens=step)
        hidden = self.decoder.embed_tokens(tokens)
        for block, past in zip(blocks, self.past.unbind(1), strict=True):
            self_attention, cross_attention, feed_forward = block.layer
            hidden = hidden + _attend_to_answer(
                self_attention.SelfAttention, self_attention.layer_norm(hidden), past, bias
            )
            hidden = hidden + self._attend_to_prompt(
                cross_attention.EncDecAttention, cross_attention.layer_norm(hidden)
            )
            hidden = feed_forward(hidden)
        self.hidden: Tensor = self.decoder.final_layer_norm(hidden) * self.scale

    def _attend_to_prompt(self, attention: Any, hidden: Tensor) -> Tensor:
        """Fold the key projection into the queries, and project the values after the sum.

        This is cheaper, since an answer has far fewer tokens than its prompt.
        """
        heads = attention.n_heads, -1
        keys, values = (layer.weight.unflatten(0, heads) for layer in (attention.k, attention.v))
        queries = torch.einsum("shk,hkw->shw", attention.q(hidden).unflatten(1, heads), keys)
        scores = (queries @ self.encoded.mT).masked_fill(~self.prompt_mask[:, None], -torch.inf)
        attended = torch.einsum("shw,hkw->shk", scores.softmax(dim=2) @ self.encoded, values)
        output: Tensor = attention.o(attended.flatten(1))
        return output


def _attend_to_answer(attention: Any, hidden: Tensor, past: Tensor, bias: Tensor) -> Tensor:
    """[sequences, width] -> [sequences, width]. Writes the new key and value into `past`."""
    query, key, value = (
        layer(hidden).unflatten(1, (attention.n_heads, -1))
        for layer in (attention.q, attention.k, attention.v)
    )
    past[:, 0, :, -1], past[:, 1, :, -1] = key, value
    weights = (query[:, :, None] @ past[:, 0].mT + bias).softmax(dim=3)
    output: Tensor = attention.o((weights @ past[:, 1]).flatten(1))
    return output
