"""The search interface of generative models, and its implementation on transformers' `generate`.

A search either finds the most probable sequences for each prompt, or scores forced sequences.
`run_search` works with any transformers model, and is the reference for the optimized searches.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

EOS_PLACEHOLDER = -1
"""In `forced_token_ids`, stands for the most probable EOS token at that step."""

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]
"""Maps `(input_ids, scores)` to the scores from which the next token is selected."""

# These settings in a model's `generation_config` could ban a forced token or force another one.
_UNCONSTRAINED_GENERATION: dict[str, Any] = {
    "min_length": 0,
    "min_new_tokens": None,
    "no_repeat_ngram_size": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}


class SearchConfig(NamedTuple):
    max_new_tokens: int
    eos_token_ids: Sequence[int]
    beams: int = 1
    num_return_sequences: int = 1
    length_penalty: float = 0.0
    """As in transformers' beam search. With 0, sequences are ranked by total log-probability."""
    forced_token_ids: Tensor | None = None
    """[prompts, num_return_sequences, max_new_tokens], padded with `EOS_PLACEHOLDER`.

    If set, these sequences are scored and nothing is searched.
    """

    @property
    def sequences_per_prompt(self) -> int:
        return max(self.beams, self.num_return_sequences)


class GenerationOutput(NamedTuple):
    token_ids: Tensor
    """[prompts, num_return_sequences, tokens]. Tokens after the first EOS are padding."""
    log_probabilities: Tensor
    """[prompts, num_return_sequences]. The sum over all tokens, including the EOS token."""


def select_top_tokens(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities and ids of the most probable tokens, both [rows, top_k].

    `log_softmax` rounds the top log-probability to 0 once the other tokens sum to under 1e-7,
    which makes a confident model's answers indistinguishable. `log1p` of that sum does not.
    """
    logits = logits.float()
    top_logits, token_ids = logits.topk(min(top_k, logits.shape[1]))
    max_logits = top_logits[:, :1]
    other_weights = (logits - max_logits).exp_().scatter_(1, token_ids[:, :1], 0)
    return top_logits - max_logits - other_weights.sum(dim=1, keepdim=True).log1p(), token_ids


class ForcedSequenceScorer:
    """Accumulates the log-probabilities of `config.forced_token_ids`, one step at a time."""

    def __init__(self, config: SearchConfig, device: torch.device) -> None:
        assert config.forced_token_ids is not None
        self.forced_token_ids = config.forced_token_ids.to(device)
        self.eos_token_ids = torch.tensor(config.eos_token_ids, device=device)
        # [sequences], excluding the EOS token
        self.lengths = (self.forced_token_ids != EOS_PLACEHOLDER).sum(dim=2).flatten()
        self.log_probabilities = torch.zeros(len(self.lengths), device=device)

    def advance(self, logits: Tensor, rows: Tensor, step: int) -> Tensor:
        """Score and return each sequence's token at `step`. `rows` maps sequences to `logits`."""
        logits = logits.float()
        forced_ids = self.forced_token_ids[..., step].flatten()
        best_eos_ids = self.eos_token_ids[logits[:, self.eos_token_ids].argmax(dim=1)]
        token_ids = torch.where(forced_ids == EOS_PLACEHOLDER, best_eos_ids[rows], forced_ids)
        top_log_probabilities, top_ids = select_top_tokens(logits, 1)
        logit_gaps = logits[rows, token_ids] - logits.gather(1, top_ids)[rows, 0]
        token_scores = logit_gaps + top_log_probabilities[rows, 0]
        self.log_probabilities += torch.where(step <= self.lengths, token_scores, 0)
        return token_ids

    def result(self) -> GenerationOutput:
        is_placeholder = self.forced_token_ids == EOS_PLACEHOLDER
        token_ids = torch.where(is_placeholder, self.eos_token_ids[0], self.forced_token_ids)
        return GenerationOutput(token_ids, self.log_probabilities.view(token_ids.shape[:2]))


def run_search(
    config: SearchConfig, generate: Callable[..., Tensor], device: torch.device
) -> GenerationOutput:
    """Run a search through transformers' `generate`.

    `generate(logits_processors, **kwargs)` must return only the new tokens, as does
    `generate_new_tokens` with its model and inputs bound.
    """
    kwargs = {
        "max_new_tokens": config.max_new_tokens,
        "num_return_sequences": config.num_return_sequences,
    }
    if config.forced_token_ids is not None:
        scorer = ForcedSequenceScorer(config, device)
        processors = [build_forcing_processor(scorer.advance)]
        # Without beams, only `do_sample` allows several sequences per prompt. Sampling from a
        # single candidate is deterministic, but still advances the random generator.
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            generate(processors, do_sample=True, num_beams=1, **kwargs, **_UNCONSTRAINED_GENERATION)
        return scorer.result()
    recorder = _TopTokenRecorder(config)
    token_ids = generate(
        [recorder],
        do_sample=False,
        num_beams=config.beams,
        length_penalty=config.length_penalty if config.beams > 1 else 1.0,
        **kwargs,
    ).unflatten(0, (-1, config.num_return_sequences))
    return GenerationOutput(token_ids, recorder.compute_log_probabilities(token_ids))


def search_with_generate(
    model: Any, inputs: Any, config: SearchConfig, **kwargs: Any
) -> GenerationOutput:
    return run_search(config, partial(generate_new_tokens, model, inputs, **kwargs), model.device)


def generate_new_tokens(
    model: Any, inputs: Any, logits_processors: Sequence[LogitsProcessor] = (), **kwargs: Any
) -> Tensor:
    """Return [sequences, new tokens], whether or not `model.generate` includes the prompt."""
    input_lengths: list[int] = []

    def record_input_length(input_ids: Tensor, scores: Tensor) -> Tensor:
        input_lengths.append(input_ids.shape[1])
        return scores

    # These override `generation_config`. A repetition penalty would also count padding tokens.
    defaults = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
    processors = [record_input_length, *logits_processors]
    token_ids: Tensor = model.generate(**inputs, logits_processor=processors, **defaults | kwargs)
    return token_ids[:, input_lengths[0] :]


def collect_eos_token_ids(sources: Iterable[Any]) -> list[int]:
    """Merge the `eos_token_id` of configs and tokenizers. Each is None, an int or a list."""
    token_ids = []
    for source in sources:
        if isinstance(source.eos_token_id, list):
            token_ids += source.eos_token_id
        elif source.eos_token_id is not None:
            token_ids.append(source.eos_token_id)
    return list(dict.fromkeys(token_ids))


def trim_at_eos(token_ids: Iterable[int], eos_token_ids: Sequence[int]) -> list[int]:
    return list(takewhile(lambda token_id: token_id not in eos_token_ids, token_ids))


def build_forcing_processor(
    select_tokens: Callable[[Tensor, Tensor, int], Tensor],
) -> LogitsProcessor:
    """Mask every token except `select_tokens(scores, sequence_indices, step)`."""
    steps = count()

    def mask_scores(_: Tensor, scores: Tensor) -> Tensor:
        sequence_indices = torch.arange(len(scores), device=scores.device)
        token_ids = select_tokens(scores, sequence_indices, next(steps))
        return torch.full_like(scores, -torch.inf).scatter(1, token_ids[:, None], 0.0)

    return mask_scores


class _TopTokenRecorder:
    """Records each step's top tokens. `output_scores=True` would store the entire vocabulary."""

    def __init__(self, config: SearchConfig) -> None:
        self.config = config
        self.steps: list[tuple[Tensor, Tensor, Tensor]] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        generated_ids = input_ids[:, input_ids.shape[1] - len(self.steps) :].clone()
        # Beam search never extends a beam with a token outside this many candidates.
        candidate_count = self.config.beams + len(self.config.eos_token_ids)
        self.steps.append((generated_ids, *select_top_tokens(scores, candidate_count)))
        return scores

    def compute_log_probabilities(self, token_ids: Tensor) -> Tensor:
        """Map [prompts, sequences, tokens] to their total log-probability, [prompts, sequences]."""
        device, beams = token_ids.device, self.config.beams
        first_rows = beams * torch.arange(len(token_ids), device=device)[:, None]
        is_eos = torch.isin(token_ids, torch.tensor(self.config.eos_token_ids, device=device))
        is_padding = is_eos.cumsum(dim=2) > is_eos.long()
        totals = torch.zeros(token_ids.shape[:2], device=device)
        steps = self.steps[: token_ids.shape[2]]
        for step, (generated_ids, top_scores, top_ids) in enumerate(steps):
            # Find the beam that held each sequence's prefix at this step.
            matches = generated_ids.unflatten(0, (-1, 1, beams)) == token_ids[:, :, None, :step]
            rows = first_rows + matches.all(dim=3).int().argmax(dim=2)
            is_selected = top_ids[rows] == token_ids[:, :, step, None]
            # A selected token that was not recorded is tied with the last recorded one.
            scores = torch.where(is_selected, top_scores[rows], top_scores[rows, -1:]).amax(dim=2)
            totals += scores.masked_fill(is_padding[:, :, step], 0)
        return totals
