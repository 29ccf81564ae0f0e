"""The evaluator: every system gets the same questions, post-processing and scoring rule."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from fusevqa.console import log_info
from fusevqa.data.records import Split
from fusevqa.devices.distributed import get_rank
from fusevqa.errors import InputError
from fusevqa.evaluation.inference import RunAnswers, run_system
from fusevqa.evaluation.options import EvalOptions
from fusevqa.evaluation.output import OutputDirectory, assign_file_stems
from fusevqa.evaluation.predictions.formats import check_submission, read_predictions
from fusevqa.evaluation.predictions.question_ids import build_question_labels
from fusevqa.evaluation.results import Results
from fusevqa.evaluation.scoring import score_systems
from fusevqa.evaluation.system import Context, System, describe_truncation
from fusevqa.evaluation.wups import Wups
from fusevqa.paths import get_public_name

MAX_SYSTEMS = 64  # The report holds every pairwise comparison.
MAX_RUNS = 200  # The answers of all runs are in memory at once.
MAX_ANSWERS = 20_000_000  # VQAv2 val under all 70 corruption conditions needs 15.2 million.

AnswerSource = System | Path


def evaluate(
    systems: Mapping[str, AnswerSource | Mapping[int, AnswerSource]],
    full_split: Split,
    options: EvalOptions,
    context: Context,
    *,
    distributed: bool,
) -> Results | None:
    """Run and score `systems` on `context.questions`, a sample of `full_split`.

    A value of `systems` is a `System`, the path of a predictions file, or a mapping from seeds to
    either. `distributed` launches or joins other processes, of which only rank 0 writes files.
    Return None on the other ranks, and if the split has no reference answers.
    """
    # Validate all input before any system runs.
    split = context.questions or full_split
    benchmark = split.benchmark
    runs = list(_iter_runs(systems))
    files = {stem: source for stem, _, _, source in runs if isinstance(source, Path)}
    models = {stem: source for stem, _, _, source in runs if isinstance(source, System)}
    _validate_options(len(systems), len(runs), files.values(), split, options)
    wups = _load_wups(split, options.wups)
    if server_ids := benchmark.get_submission_ids(split.name):
        check_submission(server_ids, split)
    predictions = read_predictions(
        files.values(), full_split, split, server_ids, options.answer_key
    )
    file_texts = dict(zip(files, predictions, strict=True))
    if models:
        split = context.questions_with_images
    input_splits = {
        stem: split.replace_images(model.get_input_images(split.get_images()))
        for stem, model in models.items()
    }
    output = OutputDirectory(Path(options.out), [*models, *files], files)

    # Run inference.
    if distributed:
        _launch_processes(context)
    if len(split) < len(full_split) and server_ids:
        log_info("Writing no submission file, which must cover the full split. Remove --limit.")
        server_ids = []
    labels = build_question_labels(split, full_split)
    runs_by_name: dict[str, list[RunAnswers]] = {name: [] for name in systems}
    journals = []
    for stem, name, seed, source in runs:
        label = name if seed is None else f"{name}, seed {seed}"
        if isinstance(source, Path):
            run = RunAnswers(label, file_texts[stem], {"predictions": get_public_name(source)})
        else:
            run, journal = run_system(label, source, input_splits[stem], context, output.path)
            journals.append(journal)
        # Write each run's answers at once, so that they survive the failure of a later system.
        output.write_answers(stem, run, labels, server_ids)
        runs_by_name[name].append(replace(run, name=name, seed=seed))
        if (count := run.truncated_answer_count) and not split.has_answers and get_rank() == 0:
            log_info(describe_truncation(label, count, run.answer_limit_setting))
    if get_rank() > 0:
        return None

    # Score the answers and write the results.
    system_runs = list(runs_by_name.values())
    scored = None
    if split.has_answers:
        is_held_out = bool(options.data.held_out_photos)
        is_default_split = split.name == benchmark.default_split and not is_held_out
        published = options.get_published_figures(benchmark.published if is_default_split else None)
        scored = score_systems(
            system_runs, split, len(full_split), options.seed, wups, published, is_held_out
        )
        output.write_results(scored, options.gallery)
    else:
        log_info(f"The split has no reference answers to score. See {output.path / 'predictions'}")
        if not benchmark.splits:
            log_info("If a column contains the reference answers, set --data.columns.answers.")
    output.write_question_table(split, system_runs, scored)
    if server_ids:
        log_info(f"Submission files, with {len(server_ids):,} ids: {output.path / 'submission'}")
    output.finalize()
    for journal in journals:
        journal.delete()
    return scored.results if scored else None


def _iter_runs(
    systems: Mapping[str, AnswerSource | Mapping[int, AnswerSource]],
) -> Iterator[tuple[str, str, int | None, AnswerSource]]:
    """Yield `(file_stem, system_name, seed, source)` for each run of each system."""
    for name, stem in assign_file_stems(systems).items():
        if isinstance(system := systems[name], Mapping):
            for seed, source in system.items():
                yield f"{stem}/seed{seed}", name, seed, source
        else:
            yield stem, name, None, system


def _validate_options(
    system_count: int, run_count: int, files: Collection[Path], split: Split, options: EvalOptions
) -> None:
    if system_count > MAX_SYSTEMS or run_count > MAX_RUNS:
        raise InputError(
            f"The limit is {MAX_SYSTEMS} systems and {MAX_RUNS} runs per evaluation, but got "
            f"{system_count} systems and {run_count} runs. Evaluate fewer at a time."
        )
    conditions = options.data.get_conditions()
    if conditions and files:
        raise InputError(
            f"Cannot apply image corruptions to the predictions file {min(files)}. Score it in a "
            "separate command, without --data.corruptions."
        )
    if (answer_count := len(split) * (1 + len(conditions))) > MAX_ANSWERS:
        raise InputError(
            f"This evaluation needs {answer_count:,} answers per system, and the limit is "
            f"{MAX_ANSWERS:,}. Set --limit, or use fewer --data.corruptions."
        )
    if options.wups and not split.benchmark.has_word_answers:
        raise InputError(f"The answers of {split.benchmark.name} are not words. Remove --wups.")


def _load_wups(split: Split, is_requested: bool | None) -> Wups | None:
    """Load the WUPS scorer if enabled. Missing WordNet is an error only with `--wups true`."""
    is_enabled = split.benchmark.reports_wups if is_requested is None else is_requested
    if not is_enabled:
        return None
    try:
        return Wups(split.benchmark.normalize_for_wups)
    except InputError as error:
        if is_requested:
            raise
        log_info(f"Computing accuracy only. {error}")
        return None


def _launch_processes(context: Context) -> None:
    from lightning.fabric import Fabric
    from lightning.fabric.strategies.ddp import DDPStrategy

    from fusevqa.devices.launcher import configure_launch

    # Ranks synchronize only after a system has answered every batch, so one may wait for hours.
    strategy = DDPStrategy(timeout=timedelta(days=1))
    Fabric(**configure_launch(context.devices, context.hardware), strategy=strategy).launch()
