"""`fusevqa.evaluate` and `fusevqa eval`: loads the data and systems, then runs the evaluator."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fusevqa.api.inference import Predictor
from fusevqa.api.parsing import parse_eval_options, to_cli_flags
from fusevqa.api.system_spec import LoadedSystem, split_system_name
from fusevqa.api.systems import NamedSource, SystemSource, open_systems
from fusevqa.console import log_info
from fusevqa.data.datasets.registry import read_eval_split, read_labeled_split
from fusevqa.data.options import EvalDataOptions
from fusevqa.devices.process import scoped_process_settings
from fusevqa.errors import InputError, MissingSplitError
from fusevqa.evaluation import evaluator
from fusevqa.evaluation.options import EvalOptions
from fusevqa.evaluation.output import REPORT_FILE
from fusevqa.evaluation.report.summaries import print_summary
from fusevqa.evaluation.results import Results
from fusevqa.evaluation.system import Context
from fusevqa.training.config import AUTO, count_held_out_images

EvalSource = SystemSource | Predictor


@scoped_process_settings()
def evaluate(
    systems: EvalSource | Sequence[EvalSource] | Mapping[str, EvalSource], **options: Any
) -> Results | None:
    """Score `systems` on the same questions, print the summary, and write the output directory.

    A system is anything that `fusevqa eval` accepts, a function `(image, question) -> answer`, a
    subclass of `System`, or the result of `load`. Pass a dict to name the systems. `options` are
    those of `fusevqa eval`, as in `data={"root": "~/vqa"}, limit=1000`.

    Returns the fields of results.json as attributes, or None if the split has no answers.
    """
    sources = _to_named_sources(systems)
    if not sources:
        raise InputError('Pass at least one system, as in `fusevqa.evaluate(["zero_shot"])`.')
    eval_options = parse_eval_options(to_cli_flags(options))
    if eval_options.trainer.world_size > 1:
        raise InputError("Multiple devices require separate processes. Use `fusevqa eval`.")
    return run_evaluation(eval_options, sources, single_process=True)


def _to_named_sources(systems: Any) -> list[NamedSource]:
    pairs: list[tuple[str | None, Any]]
    if isinstance(systems, Mapping):
        pairs = list(systems.items())
    else:
        if isinstance(systems, str) or not isinstance(systems, Sequence):
            systems = [systems]
        pairs = [
            split_system_name(source) if isinstance(source, str) else (None, source)
            for source in systems
        ]
    return [
        (
            name,
            LoadedSystem(source.name, source.system) if isinstance(source, Predictor) else source,
        )
        for name, source in pairs
    ]


def run_evaluation(
    options: EvalOptions, sources: Sequence[NamedSource], *, single_process: bool = False
) -> Results | None:
    """Evaluate and print the summary. `single_process` ignores the caller's own torchrun job."""
    log_info("Checking the data and the systems")
    options = replace(options, data=_resolve_holdout(options.data))
    split = read_eval_split(options.data)
    split.require_metric()
    sample = split.sample(options.limit, options.seed)
    context = Context(options.trainer, options.data, options.seed, questions=sample)
    is_distributed = not single_process and (
        options.trainer.world_size > 1 or "TORCHELASTIC_RUN_ID" in os.environ
    )
    systems = open_systems(sources, context)
    results = evaluator.evaluate(systems, split, options, context, distributed=is_distributed)
    if results:
        print_summary(results)
        log_info(f"Report: {Path(options.out, REPORT_FILE)}")
    return results


def _resolve_holdout(data: EvalDataOptions) -> EvalDataOptions:
    """Resolve `held_out_photos=auto` as training does: use val if it exists, or hold out images."""
    if data.held_out_photos != AUTO:
        return data
    data = replace(data, held_out_photos=None)
    if data.split is None:
        with suppress(MissingSplitError):
            read_labeled_split(data, "val")
            return replace(data, split="val")
    train_split = read_labeled_split(data, data.split)
    return replace(data, held_out_photos=count_held_out_images(train_split))
