"""python -m benchmarks.ablations --root DAQUAR_DIR [--rows ROW ...] [-- FLAG ...]

Print the table of fusions and settings in docs/results.md. Each row changes the `ablation` recipe,
and is scored on held-out training images. Repeat the command to resume. FLAGs are passed to
train.py.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from benchmarks.accuracy import format_mean
from benchmarks.measurement import run_in_subprocess
from fusevqa.commands.main import main as run_fusevqa

_TRAIN_DECODER = (
    "--model.decoder.frozen=false --model.fusion.lr=6e-4 --scorer.epochs=0 --trainer.max_steps=-1 "
    "--trainer.max_epochs=2 --trainer.check_val_every_n_epoch=2"
)
_DECODER_ALONE = f"{_TRAIN_DECODER} --model.fusion.classifier=false"
ROWS = {
    "attention": "",
    "pooled": "--model.fusion.kind=pooled",
    "cross_attention": "--model.fusion.kind=cross_attention",
    "product": "--model.fusion.kind=pooled --model.fusion.product=512",
    "no_word_embeddings": "--model.fusion.word_embeddings=false",
    "beams": "--model.beams=3",
    "low_lr": "--scorer.lr=2e-4",
    "high_lr": "--scorer.lr=2e-3",
}
SINGLE_SEED_ROWS = {
    "no_warmup": _TRAIN_DECODER,
    "no_classifier": _DECODER_ALONE,
    "tokens": f"{_DECODER_ALONE} --model.fusion.kind=tokens",
}


def measure_row(row: str, args: argparse.Namespace) -> list[float]:
    """Train the row's seeds unless their results exist, and return each seed's accuracy."""
    directory = args.out / row
    if not directory.exists():
        flags = ["--config=ablation", *(ROWS | SINGLE_SEED_ROWS)[row].split()]
        flags += [f"--data.root={args.root}", *(["--seeds=0,1,2"] if row in ROWS else [])]
        with tempfile.TemporaryDirectory() as run_dir:  # Each run has gigabytes of weights.
            run_in_subprocess(run_fusevqa, ["train", f"--run_dir={run_dir}", *flags, *args.flags])
            directory.mkdir(parents=True)
            for index, path in enumerate(sorted(Path(run_dir).rglob("validations.json"))):
                shutil.copy(path, directory / f"seed{index}.json")
    runs = (json.loads(path.read_text()) for path in sorted(directory.glob("*.json")))
    return [run["validations"][-1]["accuracy"] for run in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", required=True)
    parser.add_argument("--out", type=Path, default=Path("results/ablations"))
    all_rows = [*ROWS, *SINGLE_SEED_ROWS]
    parser.add_argument("--rows", nargs="+", choices=all_rows, default=all_rows)
    parser.add_argument("flags", nargs="*")
    args = parser.parse_intermixed_args()
    for row in args.rows:
        print(f"| {row} | {format_mean(measure_row(row, args))} |", flush=True)


if __name__ == "__main__":
    main()
