"""Record each fusion's training loss at each step. To record those of a release:

PYTHONPATH=RELEASE_CHECKOUT python tests/released/seeded_losses.py > seeded_losses.json
"""

import json
import tempfile
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fusevqa.commands.main import main

FUSION_KINDS = ("pooled", "tokens", "cross_attention")


def record_losses(data_root, run_directory, fusion_kind):
    flags = ["--config=tiny", "--trainer.accelerator=cpu", "--trainer.precision=32-true"]
    flags += ["--trainer.max_steps=30", "--trainer.log_every_n_steps=1"]
    flags += ["--trainer.check_val_every_n_epoch=50", f"--model.fusion.kind={fusion_kind}"]
    main(["train", *flags, f"--data.root={data_root}", f"--run_dir={run_directory}"])
    events = EventAccumulator(str(run_directory / "tensorboard")).Reload()
    return [round(event.value, 5) for event in events.Scalars("train/loss")]


if __name__ == "__main__":
    # This import resolves in the release's checkout, so it uses the release's names.
    from tests.samples import write_colours

    with tempfile.TemporaryDirectory() as directory:
        root = write_colours(Path(directory, "vqa"))
        losses = {kind: record_losses(root, Path(directory, kind), kind) for kind in FUSION_KINDS}
    print(json.dumps(losses))
