"""python benchmarks/transformers_baseline.py {blip,vlm} QUESTIONS.csv

Answer a table's questions with batched `generate` and one image per question, as in transformers'
documentation. It does not import fusevqa, so its startup time is that of transformers alone.
"""

import argparse
import csv
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path

import torch
import transformers
from PIL import Image

BLIP_ID = "Salesforce/blip-vqa-base"
SMOLVLM_ID = "HuggingFaceTB/SmolVLM-256M-Instruct"

AnswerFunction = Callable[[list[Image.Image], Sequence[str]], list[str]]


def load_blip(device: str, dtype: torch.dtype) -> AnswerFunction:
    processor = transformers.AutoProcessor.from_pretrained(BLIP_ID, backend="pil")
    model = transformers.BlipForQuestionAnswering.from_pretrained(BLIP_ID, dtype=dtype).to(device)

    def generate_answers(images: list[Image.Image], questions: Sequence[str]) -> list[str]:
        inputs = processor(images=images, text=list(questions), padding=True, return_tensors="pt")
        token_ids = model.generate(**inputs.to(device, dtype), max_new_tokens=20)
        return processor.batch_decode(token_ids, skip_special_tokens=True)

    return generate_answers


def load_vlm(device: str, dtype: torch.dtype) -> AnswerFunction:
    """Load SmolVLM with the settings of configs/vlm.yaml."""
    one_view = {"do_image_splitting": False, "size": {"longest_edge": 512}}
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM_ID, backend="pil", **one_view)
    model_class = transformers.AutoModelForImageTextToText
    model = model_class.from_pretrained(SMOLVLM_ID, dtype=dtype).to(device)

    def build_prompt(question: str) -> str:
        text = {"type": "text", "text": f"{question}\nGive a very brief answer."}
        message = {"role": "user", "content": [{"type": "image"}, text]}
        return processor.apply_chat_template([message], add_generation_prompt=True)

    def generate_answers(images: list[Image.Image], questions: Sequence[str]) -> list[str]:
        inputs = processor(
            text=list(map(build_prompt, questions)),
            images=[[image] for image in images],
            padding=True,
            padding_side="left",
            return_tensors="pt",
        )
        token_ids = model.generate(**inputs.to(device, dtype), max_new_tokens=16)
        new_ids = token_ids[:, inputs["input_ids"].shape[1] :]
        return processor.batch_decode(new_ids, skip_special_tokens=True)

    return generate_answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["blip", "vlm"])
    parser.add_argument("table", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--batch_size", type=int, default=8)
    args = parser.parse_args()
    load_model = load_blip if args.model == "blip" else load_vlm
    generate_answers = load_model(args.device, getattr(torch, args.dtype))
    with args.table.open(encoding="utf-8", newline="") as file:
        for rows in batched(csv.DictReader(file), args.batch_size):
            images = [Image.open(row["photo"]).convert("RGB") for row in rows]
            print(*generate_answers(images, [row["question"] for row in rows]), sep="\n")


if __name__ == "__main__":
    main()
