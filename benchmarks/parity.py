"""python -m benchmarks.parity --root VQAV2_DIR MODEL[,SETTING=VALUE] ...

Compare fusevqa's answers with those of the model's transformers class, called on one question at
a time. Both run in fp32. The exit status is 1 if any answer differs.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from fusevqa.api.systems import open_system
from fusevqa.data.batches import Batch, ImageQuestion
from fusevqa.data.datasets.registry import read_split
from fusevqa.data.options import DataOptions
from fusevqa.devices.options import DeviceOptions
from fusevqa.devices.process import configure_cli_process
from fusevqa.evaluation.system import Context
from fusevqa.models import hub
from fusevqa.models.vlm.preprocessing import load_processor

_MAX_QUESTIONS_PER_IMAGE = 4


@torch.inference_mode()
def generate_reference_answers(stage: Any, examples: Sequence[ImageQuestion]) -> Iterator[str]:
    """Answer through a separately loaded transformers model, with the settings of `stage`."""
    model_class = getattr(transformers, hub.get_architectures(stage.config)[0])
    model = hub.load_weights(model_class, stage.name, dtype=torch.float32)
    model.to(stage.hardware.device)
    processor = load_processor(stage.name)
    run_model = _REFERENCE_FUNCTIONS.get(stage.config.model_type, _run_chat_model)
    for image, question in examples:
        yield run_model(stage, model, processor, image.open(), question).strip()


def _run_blip(stage: Any, model: Any, processor: Any, image: Any, question: str) -> str:
    inputs = processor(images=image, text=question, return_tensors="pt").to(model.device)
    token_ids = model.generate(**inputs, max_new_tokens=stage.max_new_tokens)
    return processor.decode(token_ids[0], skip_special_tokens=True)


def _run_vilt(stage: Any, model: Any, processor: Any, image: Any, question: str) -> str:
    inputs = processor(images=image, text=question, return_tensors="pt").to(model.device)
    return model.config.id2label[model(**inputs).logits.argmax().item()]


def _run_chat_model(stage: Any, model: Any, processor: Any, image: Any, question: str) -> str:
    processor.image_processor = stage.preprocessor.processor.image_processor  # Applies `one_view`.
    text = stage.prompt.format(question=question)
    content = [{"type": "image", "image": image}, {"type": "text", "text": text}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    ).to(model.device)
    token_ids = model.generate(**inputs, max_new_tokens=stage.max_new_tokens, do_sample=False)
    new_ids = token_ids[0, inputs["input_ids"].shape[1] :].tolist()
    has_eos = np.isin(new_ids[-1], model.generation_config.eos_token_id)
    return processor.decode(new_ids[:-1] if has_eos else new_ids, skip_special_tokens=True)


_REFERENCE_FUNCTIONS: dict[str, Callable[..., str]] = {"blip": _run_blip, "vilt": _run_vilt}


def build_batch(data: DataOptions, question_count: int) -> Batch:
    """Take a few questions from each of the val images that have the most questions."""
    split = read_split(data, "val").with_images()
    rows: list[int] = []
    for image_index in np.argsort(-split.questions_per_image, kind="stable")[:question_count]:
        image_rows = np.flatnonzero(split.photo_of_question == image_index)
        rows += image_rows[:_MAX_QUESTIONS_PER_IMAGE].tolist()
    return Batch.from_rows(split, np.array(rows[:question_count]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--root", required=True, help="VQAv2, or a subset of it")
    parser.add_argument("--questions", type=int, default=20)
    args = parser.parse_args()
    configure_cli_process()
    data = DataOptions(root=args.root)
    context = Context(DeviceOptions(precision="32-true"), data, seed=0)
    batch = build_batch(data, args.questions)
    examples, has_mismatch = batch.get_image_questions(), False
    print(f"{len(examples)} questions on {len(batch.photos)} images, {context.hardware}")
    for name in args.models:
        system = open_system(name, context)
        (answers,) = system.answer([batch])
        expected_answers = generate_reference_answers(system.model, examples)
        match_count = 0
        for example, answer, expected in zip(examples, answers, expected_answers, strict=True):
            if answer.strip() == expected:
                match_count += 1
            else:
                has_mismatch = True
                print(f"  {example} {answer!r}, expected {expected!r}")
        summary = f"{match_count} of {len(examples)} the same, {len(set(answers))} distinct"
        print(f"{name}: {summary}", flush=True)
    sys.exit(has_mismatch)


if __name__ == "__main__":
    main()
