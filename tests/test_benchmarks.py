"""Runs the benchmarks on tiny models and generated data."""

import json
import re
import subprocess
import sys
from argparse import Namespace
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import (
    accuracy,
    answering,
    commands,
    epoch,
    fast_paths,
    plot,
    scaling,
    training,
)
from benchmarks.workload import VQAV2_QUESTION_COUNTS, sample_question_counts, write_workload
from fusevqa import FusionModel, GroundedFusion
from fusevqa.models.execution.fast_paths import FastPath
from tests.data import test_daquar
from tests.models.execution.equivalence import BF16_HARDWARE
from tests.samples import (
    CPU_HARDWARE,
    CPU_WITHOUT_FAST_PATHS,
    REPO_ROOT,
    build_tiny_model,
    get_fusion_flags,
    make_split_batches,
    read_dataset_split,
)


@pytest.fixture(scope="module")
def workload_root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("workload")
    write_workload(directory, 216, source=None)
    return directory


@pytest.fixture
def run_benchmark(monkeypatch, capsys, tmp_path):
    """Calls a benchmark's `main` in this process, and returns its stdout."""
    monkeypatch.chdir(tmp_path)  # Also restores the directory, which `scaling` changes.

    def call_directly(function, *args):
        return function(*args)

    def run_main(module, *flags):
        monkeypatch.setattr(sys, "argv", ["benchmark", *flags])
        monkeypatch.setattr(module, "run_in_subprocess", call_directly)
        module.main()
        return capsys.readouterr().out

    return run_main


def test_workload_matches_vqav2_statistics(workload_root):
    split = read_dataset_split(workload_root, "train").with_images()
    assert split.questions_per_image.mean() == 5.4
    assert split.get_images()[0].open().size == (640, 480)
    counts = sample_question_counts(VQAV2_QUESTION_COUNTS["train"], np.random.default_rng(0))
    assert (sum(counts), min(counts)) == (VQAV2_QUESTION_COUNTS["train"], 3)
    assert 250 < max(counts) < 300


def test_unique_images_have_distinct_digests(tmp_path):
    write_workload(tmp_path, 540, source=None, unique_images=True)
    images = read_dataset_split(tmp_path, "train").with_images().get_images()
    assert len({image.digest for image in images}) == 100


@pytest.mark.parametrize("recipe", training.RECIPES)
@pytest.mark.parametrize(("variant", "shares_images"), [("fusevqa", True), ("plain", False)])
def test_training_variant_runs_offline(workload_root, recipe, variant, shares_images):
    args = Namespace(root=None, size="tiny", batch_size=32, plain_batch_size=8, warmup=1, steps=2)
    timing = training.measure_variant(recipe, variant, args, workload_root)
    assert (timing.questions_per_image >= 3) == shares_images


def test_plain_encoding_covers_all_cached_features(color_dataset_root, monkeypatch):
    counts = Counter()

    def count_inputs(owner, method_name, get_size):
        original_method = getattr(owner, method_name)

        def record_call(*args):
            counts[method_name] += get_size(args[-1])
            return original_method(*args)

        monkeypatch.setattr(owner, method_name, record_call)

    count_inputs(FusionModel, "encode_photos", len)
    count_inputs(FusionModel, "encode_questions", lambda texts: len(texts.lengths))
    count_inputs(GroundedFusion, "embed_answers", lambda texts: len(texts.lengths))
    flags = ["--config=tiny", *get_fusion_flags("grounded"), "--model.fusion.listed_answers=2"]
    flags += ["--data.name=vqav2", f"--data.root={color_dataset_root}"]
    examples = commands.read_examples(color_dataset_root, "train")
    commands.time_plain_encoding(flags, examples)
    count = len(examples)
    assert counts == {"encode_photos": count, "encode_questions": count, "embed_answers": 2}


def test_no_benchmark_shadows_a_standard_library_module():
    """transformers_baseline.py runs as a script, which puts its directory first in sys.path."""
    names = {path.stem for path in Path(commands.__file__).parent.glob("*.py")}
    assert not names & sys.stdlib_module_names


def test_plot_matches_results_table():
    assert {"starter", "prior", "zero_shot"} < {point.system for point in plot.read_points()}
    assert plot.PLOT_PATH.read_text(encoding="utf-8") == plot.render_plot()


@pytest.mark.slow
def test_systems_are_timed_until_one_fails(run_benchmark, capsys):
    with pytest.raises(SystemExit, match="mistyped"):
        run_benchmark(commands, "--questions=6", "--rounds=1", "--systems", "prior", "mistyped")
    assert re.fullmatch(r".* 6 questions\nprior: [\d.]+ \(.*\) s\n", capsys.readouterr().out)


@pytest.mark.slow
def test_second_start_is_compared_with_first(run_benchmark):
    stdout = run_benchmark(commands, "second_start", "--questions=6", "--images=20", "--rounds=1")
    assert re.search(r"second_start: .* s, baseline .*: [\d.]+ \(", stdout)


@pytest.mark.slow
def test_answering_runs_offline(run_benchmark):
    stdout = run_benchmark(answering, "vqav2", "--size=tiny", "--questions=30", "--rounds=1")
    assert re.search(r"vqav2, fusevqa / plain: -?[\d.]+ \(.*with startup", stdout)


@pytest.mark.slow
def test_each_fast_path_is_timed_offline(monkeypatch, capsys):
    assert set(fast_paths.WORKLOADS) >= set(FastPath) - {FastPath.CUDA_GRAPHS}
    monkeypatch.setattr(sys, "argv", ["benchmark", "--size=tiny", "--rounds=1", "--seconds=0"])
    monkeypatch.setattr(fast_paths, "select_hardware", lambda _: BF16_HARDWARE)
    fast_paths.main()
    assert re.findall(r"(?m)^(\w+), in ", capsys.readouterr().out) == list(fast_paths.WORKLOADS)


@pytest.mark.parametrize("case", scaling.CASES)
def test_scaling_case_runs_offline(case, run_benchmark):
    stdout = run_benchmark(scaling, case, "--size=tiny")
    assert re.findall(rf"{case}, (\d+): [\d.]+ s", stdout) == ["10", "100"]


@pytest.mark.slow
def test_interrupted_epoch_prints_partial_throughput(run_benchmark, monkeypatch, capsys):
    def interrupt_third_batch(timer, trainer, module, batch, batch_idx):
        if batch_idx == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(epoch.EpochTimer, "on_train_batch_start", interrupt_third_batch)
    with pytest.raises(SystemExit):
        run_benchmark(epoch, "pooled", "--size=tiny", "--fraction=0.002")
    assert re.search(r"Epoch: 2 of \d+ batches, .*\n.*Projection", capsys.readouterr().out)


@pytest.mark.slow
def test_accuracy_table_has_means_over_seeds(run_benchmark, tmp_path):
    for name, content in test_daquar.OFFICIAL_FILES.items():
        (tmp_path / name).write_bytes(content)
    flags = ["daquar", f"--root={tmp_path}", f"--out={tmp_path / 'out'}", "--seeds", "0", "1"]
    flags += ["--rows", "vit_bert", "prior", "--", "--config=tiny", "--trainer.max_steps=1"]
    flags += ["--model.fusion.teacher=random:tiny_siglip", "--scorer.min_steps=0"]
    flags += ["--model.fusion.listed_answers=9", "--data.name=daquar", "--data.held_out_photos=0"]
    trained_row, prior_row = run_benchmark(accuracy, *flags).splitlines()[-2:]
    paths = tmp_path.glob("out/daquar/vit_bert/*/scores/results.json")
    first, second = (json.loads(path.read_text())["systems"][0]["accuracy"] for path in paths)
    mean, deviation = (first + second) / 2, abs(first - second) / 2**0.5
    assert trained_row.startswith(f"| vit_bert | {mean:.1f} ± {deviation:.1f} |")
    assert prior_row.startswith("| prior | 33.3 |")


def run_python(*args):
    return subprocess.run([sys.executable, *args], cwd=REPO_ROOT, capture_output=True, text=True)


@pytest.mark.slow
def test_gpu_command_runs_offline():
    process = run_python("-m", "benchmarks.gpu", "--size=tiny")
    assert process.returncode == 0, process.stdout + process.stderr
    assert "pooled, fusevqa / plain: " in process.stdout
    steps = re.findall(r"Projection to full size.*\n== (\w+): done", process.stdout)
    assert steps == ["vqav2", "pooled", "graphs", "compile", "grounded", "answering"]
    assert re.findall(r"goal: (\d+) s", process.stdout) == ["45", "45", "45", "300", "20"]


@pytest.mark.slow
def test_gpu_steps_continue_after_failure_or_timeout(tmp_path):
    (tmp_path / "test_killed.py").write_text(
        "import os\ndef test_fails(): assert 1 == 2\ndef test_exits(): os._exit(1)\n"
    )
    process = run_python(
        "-c",
        f"""
from benchmarks import gpu
gpu.PRELOADED_MODULES = []
gpu.STEPS = {{
    "hangs": gpu.Step(1, "timeit", "-s 'import time' 'time.sleep(600)'"),
    "fails": gpu.Step(100, "pytest", "-p benchmarks.gpu {tmp_path}"),
    "works": gpu.Step(200, "timeit", "-n 1"),
}}
gpu.main()""",
    )
    assert process.returncode == 1
    assert re.findall(r": (\w+) after", process.stdout) == ["timeout", "failed", "done"]
    assert "assert 1 == 2" in process.stdout


@pytest.mark.parametrize("hardware", [CPU_HARDWARE, CPU_WITHOUT_FAST_PATHS])
def test_forced_answer_lengths_match_vqav2(workload_root, hardware):
    model = build_tiny_model()
    batch = make_split_batches(read_dataset_split(workload_root, "train").with_images(), 216)[0]
    inputs = model.preprocessor.collate(batch)
    with torch.no_grad(), answering.force_answer_lengths():
        model.enable_fast_paths(hardware)
        token_ids = model.generate(model.prefix_of(inputs))
    assert (FastPath.PACKED_SEARCH in model.fast_paths.enabled) == hardware.fast_paths
    lengths = (token_ids != 0).sum(dim=1).float()
    assert lengths.min() == 1
    assert lengths.mean() == pytest.approx(1.25, abs=0.12)
