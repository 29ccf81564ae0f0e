"""Text generation with a language model: an encoder-decoder, a chat model or a base model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
)

from fusevqa.evaluation.system import Answer, Context
from fusevqa.models import hub
from fusevqa.models.execution import t5
from fusevqa.models.execution.fast_paths import find_generation_override
from fusevqa.models.ranking.decoding import (
    GenerationOutput,
    SearchConfig,
    collect_eos_token_ids,
    search_with_generate,
)
from fusevqa.models.ranking.ranker import CHAT_CHOICE_TEMPLATES, AnswerRanker
from fusevqa.models.stage import Stage, escape_special_tokens


class LanguageModel(Stage):
    expected_model = (
        "a language model, such as google/flan-t5-base or HuggingFaceTB/SmolLM2-135M-Instruct"
    )

    def __init__(self, context: Context, setting: str, options: Any) -> None:
        super().__init__(context, setting, options)
        self.max_new_tokens: int = options.max_new_tokens
        padding_side = "right" if self.config.is_encoder_decoder else "left"
        self.tokenizer = hub.load_pretrained(AutoTokenizer, self.name, padding_side=padding_side)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.ranker = AnswerRanker(
            self.tokenizer, CHAT_CHOICE_TEMPLATES, max_sequences=self.batch_size
        )

    def get_auto_class(self) -> Any:
        if self.config.is_encoder_decoder:
            return AutoModelForSeq2SeqLM
        # Masked LMs such as BERT also have a causal class, which they were not trained for.
        return None if type(self.config) in MODEL_FOR_MASKED_LM_MAPPING else AutoModelForCausalLM

    def generate_texts(
        self, model: Any, prompts: Sequence[str], beams: int = 1, length_penalty: float = 1
    ) -> list[str]:
        ranked = self.rank(model, prompts, [()] * len(prompts), 1, beams, length_penalty)
        return [texts[0] for texts in ranked]

    @torch.inference_mode()
    def rank(
        self,
        model: Any,
        prompts: Sequence[str],
        choices: Sequence[Sequence[str]],
        top_k: int,
        beams: int,
        length_penalty: float,
        *,
        lowercase: bool = False,
    ) -> list[list[Answer]]:
        prompt_ids = list(map(self.tokenize, prompts))
        eos_token_ids = collect_eos_token_ids([model.generation_config, self.tokenizer])
        config = SearchConfig(
            self.max_new_tokens, eos_token_ids, beams, length_penalty=length_penalty
        )
        ranker = replace(self.ranker, normalize_text=str.lower) if lowercase else self.ranker
        return ranker.rank(partial(self._search, model, prompt_ids), config, choices, top_k)

    def tokenize(self, prompt: str) -> list[int]:
        """Tokenize through the chat template, if there is one. Prompts are never truncated."""
        text = escape_special_tokens(prompt, self.tokenizer)
        is_chat = bool(self.tokenizer.chat_template)
        if is_chat:
            text = self.tokenizer.apply_chat_template(
                [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
            )
        token_ids: list[int] = self.tokenizer(text, add_special_tokens=not is_chat)["input_ids"]
        self.require_fits_context(len(token_ids) + self.max_new_tokens, prompt)
        return token_ids

    def _search(
        self, model: Any, prompt_ids: list[list[int]], indices: list[int], config: SearchConfig
    ) -> GenerationOutput:
        """Search the prompts at `indices` in batches of similar length, to minimize padding."""
        sequences = [prompt_ids[index] for index in indices]
        sorted_rows = sorted(range(len(sequences)), key=lambda row: len(sequences[row]))
        uses_fast_t5 = self._supports_fast_t5(model, config)
        # The T5 fast path stores no cross-attention keys or values for its beams.
        prompt_copies = config.sequences_per_prompt // (config.beams if uses_fast_t5 else 1)

        def count_tokens(row: int) -> int:
            return prompt_copies * (len(sequences[row]) + config.max_new_tokens)

        special_ids = {
            "eos_token_id": config.eos_token_ids,
            "pad_token_id": self.tokenizer.pad_token_id,
        }
        shape = len(sequences), config.num_return_sequences, config.max_new_tokens
        token_ids = torch.full(shape, config.eos_token_ids[0])
        log_probabilities = torch.zeros(shape[:2])
        for rows in self.iter_token_batches(sorted_rows, count_tokens, config.sequences_per_prompt):
            batch = {"input_ids": [sequences[row] for row in rows]}
            inputs = self.tokenizer.pad(batch, return_tensors="pt").to(model.device)
            batch_config = config
            if config.forced_token_ids is not None:
                batch_config = config._replace(forced_token_ids=config.forced_token_ids[rows])
            if uses_fast_t5:
                output = t5.search_t5(model, inputs, batch_config)
            else:
                output = search_with_generate(model, inputs, batch_config, **special_ids)
            token_ids[rows, :, : output.token_ids.shape[2]] = output.token_ids.cpu()
            log_probabilities[rows] = output.log_probabilities.cpu()
        return GenerationOutput(token_ids, log_probabilities)

    def _supports_fast_t5(self, model: Any, config: SearchConfig) -> bool:
        return (
            self.config.model_type == "t5"
            and self.hardware.fast_paths
            # It prunes beams that trail a finished one, which a positive penalty could revive.
            and (config.length_penalty <= 0 or config.beams == 1)
            and not find_generation_override(model)
        )
