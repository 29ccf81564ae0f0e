"""The decoding loop over a key-value cache, and its strategies: beam search, forcing, sampling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from fusevqa.models.execution.kv_cache import SharedKvCache
from fusevqa.models.execution.packing import call_in_fp32, pack_decoder_rows
from fusevqa.models.fusion.tensors import Prefix
from fusevqa.models.ranking.decoding import (
    ForcedSequenceScorer,
    GenerationOutput,
    SearchConfig,
    select_top_tokens,
)

if TYPE_CHECKING:
    from fusevqa.models.fusion.fusions.answer_scores import AnswerScores

Head = Callable[[Tensor], Tensor]
"""hidden states [active, width] -> logits [active, vocabulary]"""
TokenSampler = Callable[[Tensor, Tensor, int], Tensor]
"""(logits [active, vocabulary], sequence indices [active], step) -> token ids [active]"""


class DecoderCache(Protocol):
    hidden: Tensor
    """[active sequences, width] The decoder's output at the last token of each."""

    def extend(self, parents: Tensor, tokens: Tensor) -> None:
        """Replace the active sequences by `parents`, each followed by its token."""


class Strategy(Protocol):
    def choose(self, logits: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """Return `(parents, tokens)` for the sequences that continue. `parents` index `logits`."""


def search_packed(
    decoder: Any, prefix: Prefix, config: SearchConfig, shortlist_head: Head | None = None
) -> GenerationOutput:
    """Equivalent to the plain branch of `FusionModel.search`."""
    rows = pack_decoder_rows(decoder, prefix)
    cache = SharedKvCache(decoder, rows.packed, rows.embeddings)
    # Answer scores can promote a token outside the shortlist, whose logit is only in bf16.
    head = shortlist_head if shortlist_head and not prefix.answer_scores else decoder.lm_head
    return search_with_cache(config, cache, partial(call_in_fp32, head), prefix.answer_scores)


def search_with_cache(
    config: SearchConfig,
    cache: DecoderCache,
    head: Head,
    answer_scores: "AnswerScores | None" = None,
) -> GenerationOutput:
    """Equivalent to transformers' `generate`, for a `length_penalty` of 0 or less."""
    prompt_count, device = len(cache.hidden), cache.hidden.device
    strategy: BeamSearch | TeacherForcing
    if config.forced_token_ids is None:
        strategy = BeamSearch(prompt_count, config, device)
    else:
        strategy = TeacherForcing(config, device)
    run_decoding_loop(cache, head, strategy, config.max_new_tokens, answer_scores)
    return strategy.result()


def run_decoding_loop(
    cache: DecoderCache,
    head: Head,
    strategy: Strategy,
    max_new_tokens: int,
    answer_scores: "AnswerScores | None" = None,
) -> None:
    """The result accumulates in `strategy`. Finished sequences leave the batch."""
    prompt_indices = torch.arange(len(cache.hidden), device=cache.hidden.device)
    history = prompt_indices.new_empty(len(prompt_indices), 0)
    for step in range(max_new_tokens):
        logits = head(cache.hidden)
        if answer_scores:
            logits = answer_scores.mix_next_token(logits, prompt_indices, history)
        parents, tokens = strategy.choose(logits, step)
        if not len(parents) or step + 1 == max_new_tokens:
            break
        cache.extend(parents, tokens)
        prompt_indices = prompt_indices[parents]
        history = torch.cat([history[parents], tokens[:, None]], dim=1)


class BeamSearch:
    """Finds each prompt's most probable complete sequences, padded with EOS. One beam is greedy."""

    def __init__(self, prompt_count: int, config: SearchConfig, device: torch.device) -> None:
        self.beams, self.length_penalty = config.beams, config.length_penalty
        self.pad_token_id, self.eos_ids = (
            config.eos_token_ids[0],
            torch.tensor(config.eos_token_ids, device=device),
        )
        # To return several sequences, each beam that finishes must be replaced by a candidate.
        self.extra_candidates = len(config.eos_token_ids) if config.num_return_sequences > 1 else 0
        shape = prompt_count, config.num_return_sequences
        self.best_ids = torch.full(
            (*shape, config.max_new_tokens), self.pad_token_id, device=device
        )
        self.best_scores = torch.full(shape, -torch.inf, device=device)
        self.best_penalized_scores = self.best_scores
        # Each active beam has a flat index in [prompts, beams], a log-probability and token ids.
        self.beam_indices = torch.arange(prompt_count, device=device) * config.beams
        self.scores = torch.zeros(prompt_count, device=device)
        self.history = self.best_ids[:, 0, :0]

    def choose(self, logits: Tensor, step: int) -> tuple[Tensor, Tensor]:
        (prompt_count, _, max_new_tokens), beams = self.best_ids.shape, self.beams
        log_probabilities, top_ids = select_top_tokens(logits, beams + self.extra_candidates)
        top_count = top_ids.shape[1]
        candidates = self.scores.new_full((prompt_count * beams, top_count), -torch.inf)
        candidates[self.beam_indices] = self.scores[:, None] + log_probabilities
        logit_rows = self.beam_indices.new_zeros(prompt_count * beams)
        logit_rows[self.beam_indices] = torch.arange(len(logits), device=logits.device)
        scores, indices = candidates.view(prompt_count, -1).topk(
            beams * (1 + self.extra_candidates)
        )
        parents = logit_rows.view(prompt_count, beams).gather(1, indices // top_count)
        tokens = top_ids[parents, indices % top_count]  # [prompts, candidates]
        history = torch.cat([self.history[parents], tokens[..., None]], dim=-1)

        is_finished = torch.isin(tokens, self.eos_ids) | (step + 1 == max_new_tokens)
        finished_scores = scores.masked_fill(~is_finished, -torch.inf)
        self._update_best(history[:, :beams], finished_scores[:, :beams])
        scores, survivors = scores.masked_fill(is_finished, -torch.inf).topk(beams)
        # Scores only decrease, so a beam that cannot beat the finished sequences is pruned.
        can_win = self._apply_length_penalty(scores, step + 2) > self.best_penalized_scores[:, -1:]
        self.beam_indices = can_win.flatten().nonzero()[:, 0]
        self.scores = scores.flatten()[self.beam_indices]
        selection = self.beam_indices // beams, survivors.flatten()[self.beam_indices]
        self.history = history[selection]
        return parents[selection], self.history[:, -1]

    def result(self) -> GenerationOutput:
        return GenerationOutput(self.best_ids, self.best_scores)

    def _apply_length_penalty(self, scores: Tensor, length: int) -> Tensor:
        return scores / float(length**self.length_penalty)

    def _update_best(self, token_ids: Tensor, scores: Tensor) -> None:
        _, count, max_new_tokens = self.best_ids.shape
        length = token_ids.shape[2]
        token_ids = functional.pad(token_ids, (0, max_new_tokens - length), value=self.pad_token_id)
        penalized_scores = self.best_penalized_scores, self._apply_length_penalty(scores, length)
        self.best_penalized_scores, indices = torch.cat(penalized_scores, dim=1).topk(count)
        self.best_scores = torch.cat([self.best_scores, scores], dim=1).gather(1, indices)
        all_ids = torch.cat([self.best_ids, token_ids], dim=1)
        self.best_ids = all_ids.take_along_dim(indices[..., None], 1)


class TeacherForcing(ForcedSequenceScorer):
    """Scores given sequences. Those with a common prefix share one row until they diverge."""

    def __init__(self, config: SearchConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self.rows = torch.arange(len(self.lengths), device=device) // config.num_return_sequences

    def choose(self, logits: Tensor, step: int) -> tuple[Tensor, Tensor]:
        tokens, vocabulary_size = self.advance(logits, self.rows, step), logits.shape[1]
        is_active = step < self.lengths
        branches = (self.rows * vocabulary_size + tokens)[is_active]
        branches, rows = branches.unique(return_inverse=True)
        self.rows = torch.zeros_like(self.rows).masked_scatter(is_active, rows)
        return branches // vocabulary_size, branches % vocabulary_size


class Sampling:
    """Samples `sample_count` sequences per prompt into `token_ids`: without EOS, padded with -1."""

    def __init__(
        self,
        prompt_count: int,
        sample_count: int,
        max_new_tokens: int,
        sampler: TokenSampler,
        eos_token_ids: Sequence[int],
        device: torch.device,
    ) -> None:
        self.sampler, self.eos_ids = sampler, torch.tensor(eos_token_ids, device=device)
        self.active = torch.arange(prompt_count * sample_count, device=device)
        self.prompt_indices = self.active // sample_count
        self.token_ids = self.active.new_full((len(self.active), max_new_tokens), -1)

    def choose(self, logits: Tensor, step: int) -> tuple[Tensor, Tensor]:
        # At step 0, `logits` has one row per prompt.
        tokens = self.sampler(logits if step else logits[self.prompt_indices], self.active, step)
        survivors = (~torch.isin(tokens, self.eos_ids)).nonzero()[:, 0]
        self.active, tokens = self.active[survivors], tokens[survivors]
        self.token_ids[self.active, step] = tokens
        return (survivors if step else self.prompt_indices[survivors]), tokens
