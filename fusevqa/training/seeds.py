"""`--seeds`: trains one config with several seeds in sequence, each as a separate run."""

import gc
import sys
from dataclasses import asdict, replace
from functools import partial

import msgspec

from fusevqa.console import log_info
from fusevqa.devices import distributed
from fusevqa.errors import InputError
from fusevqa.paths import expand_user_path
from fusevqa.training.config import DEFAULT_RUN_DIR, TrainOptions
from fusevqa.training.plan import Run
from fusevqa.training.record import RUN_LENGTH_FLAGS, RecordedRun, contains_model
from fusevqa.training.resolve import make_paths_absolute
from fusevqa.training.run_directory import RunDirectory
from fusevqa.training.train import train


def train_seeds(options: TrainOptions) -> None:
    """Skip finished runs, and resume an unfinished one."""
    parent = RunDirectory(expand_user_path(options.run_dir or DEFAULT_RUN_DIR))
    parent.require_unused()
    seeds = options.seed_list
    for number, seed in enumerate(seeds, 1):
        if distributed.get_rank() == 0:
            log_info(f"Seed {seed}, {number} of {len(seeds)}")
        run_dir = str(parent.get_seed_path(seed))
        signal_number = train(
            replace(options, seed=seed, seeds=None, run_dir=run_dir),
            check_run=partial(_require_same_config, parent, seeds),
            on_start=partial(_write_parent_config, parent, options),
        )
        if signal_number := max(distributed.all_gather(signal_number)):
            sys.exit(128 + signal_number)
        gc.collect()  # The trainer and the module form a reference cycle that holds the weights.


def _write_parent_config(parent: RunDirectory, options: TrainOptions) -> None:
    """Write the config.yaml that `--resume` reads, once a run has validated the options."""
    if not options.trainer.fast_dev_run:
        parent.write_config(make_paths_absolute(options))


def _require_same_config(parent: RunDirectory, seeds: list[int], run: Run) -> None:
    """Raise before training if `eval.py` would reject the runs in `parent` as incomparable."""
    if run.options.trainer.fast_dev_run:
        return
    new_run = msgspec.convert(asdict(run.record), RecordedRun)
    seed_paths = [parent.get_seed_path(seed) for seed in seeds]
    for path in filter(contains_model, sorted(parent.path.glob("[!.]*"))):
        if path == run.directory.path or not (other_run := RecordedRun.read(path)):
            continue
        will_be_extended = path in seed_paths and other_run.steps < new_run.steps
        ignored_flags = RUN_LENGTH_FLAGS if will_be_extended else ()
        if differences := other_run.list_differences(new_run, ignored_flags):
            raise InputError(
                f"{path} and seed {run.options.seed} would differ in more than their seed: "
                f"{'; '.join(differences)}. A directory of runs is evaluated as one system, so "
                "revert the change or use another --run_dir."
            )
