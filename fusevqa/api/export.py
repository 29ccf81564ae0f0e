"""`fusevqa.export`: write a trained model to a directory that can be shared."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fusevqa.api.calibration import fit_calibration
from fusevqa.api.export_options import ExportOptions, parse_export_options
from fusevqa.api.parsing import to_cli_flags
from fusevqa.console import log_info
from fusevqa.devices.process import scoped_process_settings
from fusevqa.errors import InputError
from fusevqa.models.fusion.model import FusionModel
from fusevqa.models.fusion.serialization import loader
from fusevqa.models.fusion.serialization.export import (
    is_export,
    read_export,
    require_export_directory,
    write_export,
)
from fusevqa.models.fusion.serialization.format import (
    StoredModel,
    compute_weights_digest,
    convert_to_half,
)
from fusevqa.models.fusion.serialization.model_card import describe_private_data
from fusevqa.models.fusion.serialization.serializer import serialize_model
from fusevqa.paths import BEST_DIR, LAST_CHECKPOINT, expand_user_path
from fusevqa.training.run_directory import RunDirectory


@scoped_process_settings()
def export(model: str | os.PathLike[str], out: str | os.PathLike[str], **options: Any) -> Path:
    """Export `model` to the directory `out`, and return that directory.

    Args:
        model: A run directory (for its best weights), a checkpoint, or an exported model.
        options: The options of `fusevqa export`. `light` omits the frozen backbones that are on
            the hub, `half` stores matrices in fp16, and `calibrate_on` names a split of `data` on
            which to calibrate the model's confidences.
    """
    return run_export(os.fspath(model), os.fspath(out), parse_export_options(to_cli_flags(options)))


def run_export(model: str, out: str, options: ExportOptions) -> Path:
    output_directory, source_path = expand_user_path(out), loader.resolve_model_path(model)
    # Even with --overwrite, an export replaces neither its source nor any run's best/.
    target = output_directory.resolve()
    is_best_of_run = target.name == BEST_DIR and target.with_name(LAST_CHECKPOINT).exists()
    if target == source_path.resolve() or is_best_of_run:
        raise InputError(f"Exporting would replace the model in {out}. Export to a new directory.")
    require_export_directory(output_directory)
    original = loader.read_stored_model(source_path)
    # The round trip validates the weights, and upgrades the format of an earlier release.
    stored = serialize_model(loader.load_model(FusionModel, original))
    if stored.training_answers and not options.include_training_answers:
        raise InputError(
            f"{model} was trained on your own data, and its export would publish "
            f"{describe_private_data(stored)}. To allow that, set --include_training_answers true."
        )
    would_overwrite = is_export(output_directory) and not options.overwrite
    if would_overwrite and not _has_same_weights(output_directory, stored):
        raise InputError(
            f"{output_directory} contains a different model. Export to a new directory, or set "
            "--overwrite true to replace it."
        )
    stored.calibration = original.calibration
    if options.calibrate_on:
        stored.calibration = fit_calibration(source_path, options.calibrate_on, options)
    stored.training = _read_training_record(original)
    if options.light:
        loader.attach_hub_sources(stored)
        for role in sorted(stored.files.keys() - stored.structure.sources.keys()):
            reason = "is not on the hub" if role in stored.structure.frozen else "was trained"
            log_info(f"The light export includes the {role} backbone, because it {reason}.")
    write_export(stored, output_directory, light=options.light, half=options.half)
    return output_directory


def _has_same_weights(directory: Path, stored: StoredModel) -> bool:
    """Compare in fp16, because either model may have been exported with `half`."""
    try:
        existing = read_export(directory)
    except InputError:
        return False
    return all(
        compute_weights_digest(convert_to_half(weights))
        == compute_weights_digest(convert_to_half(stored.weights.get(group, {})))
        for group, weights in existing.weights.items()
    )


def _read_training_record(stored: StoredModel) -> dict[str, Any] | None:
    """Return `stored.training`. For last.ckpt, which is written first, add its validation score."""
    if not stored.training or stored.path.name != LAST_CHECKPOINT:
        return stored.training
    step = stored.training["step"]
    for validation in RunDirectory(stored.path.parent).read_validations(step):
        if validation.step == step:
            return stored.training | {"validation": asdict(validation)}
    return stored.training
