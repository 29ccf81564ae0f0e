"""The speed baseline: the same model in a bare PyTorch loop over unmodified transformers calls.

It uses one image per question, mixed precision, dynamic padding, clipping and fused AdamW. It omits
the answer classifier, which only makes it faster.
"""

import math
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from fusevqa.data.datasets.registry import read_split
from fusevqa.data.images import ImageRef
from fusevqa.data.loader import get_start_method
from fusevqa.data.records import Split
from fusevqa.devices.hardware import Hardware
from fusevqa.models import hub
from fusevqa.models.fusion.encoders import ImageFeatures, QuestionFeatures
from fusevqa.models.fusion.fusions.standard import AttentionFusion, TokenFusion
from fusevqa.models.fusion.model import FusionModel
from fusevqa.models.fusion.preprocessing import Preprocessor
from fusevqa.models.fusion.random_backbones import RANDOM_PREFIX
from fusevqa.training.config import TrainOptions

IGNORE_INDEX = -100

Example = tuple[ImageRef, str, list[str]]


def collate(preprocessor: Preprocessor, examples: list[Example]) -> dict[str, Tensor]:
    image_files, questions, references = zip(*examples, strict=True)
    images = [image_file.open() for image_file in image_files]
    text = preprocessor.questions.tokenizer(list(questions), padding=True, return_tensors="pt")
    tokenizer = preprocessor.answers.tokenizer
    token_ids = tokenizer(
        [f" {random.choice(candidates)}" for candidates in references], add_special_tokens=False
    )
    answers = [torch.tensor([*ids, tokenizer.eos_token_id]) for ids in token_ids["input_ids"]]
    return {
        "pixels": preprocessor.images.processor(images, return_tensors="pt")["pixel_values"],
        "question": text["input_ids"],
        "question_mask": text["attention_mask"],
        "answer": torch.nn.utils.rnn.pad_sequence(answers, True, padding_value=IGNORE_INDEX),
    }


def build_prefix(model: FusionModel, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return the prefix embeddings [questions, tokens, decoder width] and their attention mask."""
    fusion, mask = model.fusion, batch["question_mask"]
    image = model.vision(pixel_values=batch["pixels"]).last_hidden_state
    text = model.text(input_ids=batch["question"], attention_mask=mask).last_hidden_state
    questions = (text * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    if model.options.fusion.word_embeddings:
        words = (model.text.get_input_embeddings()(batch["question"]) * mask[..., None]).sum(1)
        questions = sum(functional.layer_norm(part, part.shape[1:]) for part in (questions, words))
    patches = image[:, 1:]
    if fusion.uses_image_tokens:
        patches = patches.mT.unflatten(-1, (math.isqrt(patches.shape[1]), -1))
        patches = functional.adaptive_avg_pool2d(patches, model.options.fusion.grid).flatten(2).mT
    if isinstance(fusion, AttentionFusion):
        features = ImageFeatures(image[:, 0], patches), QuestionFeatures(questions, text)
        fused = fusion(*features, torch.arange(len(image), device=image.device))
    else:
        vectors = [fusion.photo_norm(image[:, 0]), fusion.question_norm(questions)]
        fused = fusion.fused(torch.cat(vectors, dim=-1))
    if not isinstance(fusion, TokenFusion):
        return fused, mask.new_ones(fused.shape[:2])
    image_tokens = fusion.image_projection(patches)[:, :, 0]
    parts = [image_tokens, fusion.text_projection(text)[:, :, 0], fused]
    masks = [mask.new_ones(patches.shape[:2]), mask, mask.new_ones(fused.shape[:2])]
    return torch.cat(parts, dim=1), torch.cat(masks, dim=1)


def compute_loss(model: FusionModel, batch: dict[str, Tensor]) -> Tensor:
    """Return the mean cross-entropy over answer tokens."""
    (embeddings, mask), labels = build_prefix(model, batch), batch["answer"]
    answer = model.decoder.get_input_embeddings()(labels[:, :-1].clamp(min=0))
    mask = functional.pad(mask, (0, answer.shape[1]), value=1)
    logits = model.decoder(
        inputs_embeds=torch.cat([embeddings, answer], dim=1),
        attention_mask=mask,
        position_ids=mask.cumsum(1) - 1,
        logits_to_keep=labels.shape[1],
        use_cache=False,
    ).logits
    return functional.cross_entropy(
        logits.flatten(0, 1), labels.flatten(), ignore_index=IGNORE_INDEX
    )


def generate_answers(model: FusionModel, batch: dict[str, Tensor], **kwargs: Any) -> list[str]:
    (embeddings, mask), tokenizer = build_prefix(model, batch), model.preprocessor.answers.tokenizer
    token_ids = model.decoder.generate(
        inputs_embeds=embeddings,
        attention_mask=mask,
        max_new_tokens=model.options.max_answer_tokens,
        pad_token_id=tokenizer.eos_token_id,
        **kwargs,
    )
    return [text.strip() for text in tokenizer.batch_decode(token_ids, skip_special_tokens=True)]


def build_loader(
    model: FusionModel, split: Split, batch_size: int, hardware: Hardware, *, training: bool
) -> DataLoader[Any]:
    image_files = split.find_images()
    images = [image_files[index] for index in split.photo_of_question]
    examples: Any = list(
        zip(images, split.get_column("question"), split.get_column("references"), strict=True)
    )
    return DataLoader(
        examples,
        batch_size,
        shuffle=training,
        drop_last=training,
        collate_fn=partial(collate, model.preprocessor),
        num_workers=hardware.num_workers,
        multiprocessing_context=get_start_method(hardware.num_workers),
        persistent_workers=training and hardware.num_workers > 0,
        pin_memory=hardware.device.type == "cuda",
    )


def iter_training_steps(config: TrainOptions, batch_size: int, hardware: Hardware) -> Iterator[int]:
    """Train indefinitely, yielding the batch's question count after each optimizer step."""
    model = FusionModel.from_backbones(config.model)
    if not config.model.decoder.name.startswith(RANDOM_PREFIX):
        model.decoder = hub.load_weights(AutoModelForCausalLM, config.model.decoder.name)
    model.to(hardware.device).train()
    split = read_split(config.data, "train")
    loader = build_loader(model, split, batch_size, hardware, training=True)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=3e-5, fused=True)
    scaler = torch.amp.GradScaler(enabled=hardware.precision == "16-mixed")
    while True:
        for batch in loader:
            with hardware.autocast():
                loss = compute_loss(model, hardware.to_device(batch))
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(parameters, config.trainer.gradient_clip_val)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            yield batch_size
