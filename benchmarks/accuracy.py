"""python -m benchmarks.accuracy {daquar,vqa_rad} --root DIR [--rows ROW ...] [-- FLAG ...]

Print a benchmark's table in docs/results.md: train the recipes with three seeds, and score every
system on the test split. Repeat the command to resume. FLAGs are passed to train.py.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from benchmarks.measurement import run_in_subprocess
from fusevqa.commands.main import main as run_fusevqa

RECIPES = ("grounded", "vit_bert")
SHUFFLED = "shuffled"  # The grounded recipe's first seed, with a wrong image for every question.
BASELINES = {
    **{name: name for name in ("prior", "question_only", "zero_shot", "vlm")},
    "blip_vqa": "Salesforce/blip-vqa-base",
}


def evaluate_row(row: str, seed: int, args: argparse.Namespace) -> dict[str, Any]:
    """Train and evaluate one seed unless its results exist. Return its entry in results.json."""
    benchmark_directory = args.out / args.benchmark
    directory = benchmark_directory / row / f"seed{seed}"
    results_path = directory / "scores/results.json"
    if not results_path.exists():
        data_flags = [f"--data.name={args.benchmark}", f"--data.root={args.root}"]
        if row in RECIPES:
            config = args.benchmark if row == "grounded" else "vqav2_cpu"
            flags = [f"--config={config}", f"--seed={seed}", f"--run_dir={directory / 'run'}"]
            flags += ["--data.held_out_photos=0", *data_flags, *args.flags]
            run_in_subprocess(run_fusevqa, ["train", *flags])
            system = str(directory / "run/last.ckpt")
        elif row == SHUFFLED:
            system = f"shuffled:{benchmark_directory / 'grounded/seed0/run/last.ckpt'}"
        else:
            system = BASELINES[row]
        command = ["eval", system, *data_flags, f"--out={results_path.parent}"]
        run_in_subprocess(run_fusevqa, command)
    (result,) = json.loads(results_path.read_text())["systems"]
    return result


def extract_columns(result: dict[str, Any]) -> dict[str, float]:
    wups = {f"WUPS {threshold}": value for threshold, value in (result["wups"] or {}).items()}
    return {"Accuracy": result["accuracy"], **result["by_answer_type"], **wups}


def format_mean(values: list[float]) -> str:
    deviation = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.1f}{deviation}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["daquar", "vqa_rad"])
    parser.add_argument("--root", required=True)
    parser.add_argument("--out", type=Path, default=Path("results/accuracy"))
    all_rows = [*RECIPES, SHUFFLED, *BASELINES]
    parser.add_argument("--rows", nargs="+", choices=all_rows, default=all_rows)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("flags", nargs="*")
    args = parser.parse_intermixed_args()

    table = {}
    for row in args.rows:
        seeds = args.seeds if row in RECIPES else [0]
        table[row] = [extract_columns(evaluate_row(row, seed, args)) for seed in seeds]
    columns = list(table[args.rows[0]][0])
    lines = [["System", *columns], ["---"] * (1 + len(columns))]
    for row, runs in table.items():
        lines.append([row, *(format_mean([run[column] for run in runs]) for column in columns)])
    print("\n".join(f"| {' | '.join(line)} |" for line in lines))


if __name__ == "__main__":
    main()
