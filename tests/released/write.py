"""Generate a release's fixture: an archive of its checkpoints, exports, runs and results.

Run it once for each release, with a checkout of that release first on the path:

    PYTHONPATH=RELEASE_CHECKOUT python tests/released/write.py tests/released/VERSION.tar.xz

The imports from `fusevqa` and `tests` resolve in that checkout, so they use the release's names.
Do not update them when the current code is renamed.
"""

import os  # noqa: I001 (ruff takes modules that have since moved for third-party ones.)
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from huggingface_hub import constants
from lightning.pytorch import Callback

import fusevqa
from fusevqa.commands.main import main
from fusevqa.commands.train import read_options
from fusevqa.training.run import train
from tests.samples import write_colours

if fusevqa.__version__ == "0.1.0":
    from fusevqa.models.random_backbones import byte_tokenizer
else:
    from fusevqa.models.fusion.random_backbones import byte_tokenizer

CPU_FLAGS = ["--trainer.accelerator=cpu", "--trainer.precision=32-true"]
TRANSFORMER_SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
REVISION = "a" * 40


class InterruptAtStep(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            raise InterruptedError


def write_backbones(directory):
    """Return their flags. They are smaller than random:tiny, to keep the archive small."""
    torch.manual_seed(0)
    text_sizes = TRANSFORMER_SIZES | {"vocab_size": 258, "max_position_embeddings": 80}
    vision_config = transformers.ViTConfig(
        **TRANSFORMER_SIZES, intermediate_size=8, image_size=16, patch_size=4
    )
    backbones = {
        "vision": (
            transformers.ViTModel(vision_config),
            transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}),
        ),
        "text": (
            transformers.BertModel(transformers.BertConfig(**text_sizes, intermediate_size=8)),
            byte_tokenizer(),
        ),
        "decoder": (
            transformers.GPT2LMHeadModel(
                transformers.GPT2Config(**text_sizes, bos_token_id=1, eos_token_id=0)
            ),
            byte_tokenizer(),
        ),
    }
    for role, components in backbones.items():
        for component in components:
            component.save_pretrained(directory / role)
    return [f"--model.{role}.name={directory / role}" for role in backbones]


def write_tables_with_ids(directory):
    """The id column descends, so that it differs from the row numbers."""
    directory.mkdir()
    for split in ("train", "val"):
        images = sorted(Path("vqa").glob(f"{split}2014/*"))[:6]
        rows = [
            f"{{}},../{image},{question},{answer}"
            for image, color in zip(images, ["red", "green", "blue"] * 2, strict=True)
            for question, answer in [
                ("What color is it?", color),
                ("Red?", "yes" if color == "red" else "no"),
            ]
        ]
        rows = [row.format(len(rows) - index) for index, row in enumerate(rows)]
        (directory / f"{split}.csv").write_text("\n".join(["id,image,question,answer", *rows]))


def train_twice(name, flags, interrupt_step):
    """Write a finished run `name`, and the same run stopped at `interrupt_step`."""
    flags = ["--config=tiny", *CPU_FLAGS, f"--save_every_steps={interrupt_step}", *flags]
    train(read_options([*flags, f"--run_dir={name}"]))
    with suppress(InterruptedError):
        train(
            read_options([*flags, f"--run_dir={name}-interrupted"]),
            [InterruptAtStep(interrupt_step)],
        )


def write_0_1_0(output_directory):
    write_colours(Path("vqa"), training_photos=12)
    write_tables_with_ids(Path("sheets"))
    flags = [
        *write_backbones(output_directory / "backbones"),
        "--data.root=vqa",
        "--data.batch_size=12",
    ]
    flags += ["--model.fusion.kind=tokens", "--model.fusion.grid=2", "--model.decoder.lr=0.03"]
    flags += ["--model.fusion.hidden_size=16", "--trainer.check_val_every_n_epoch=25"]
    train_twice("run", [*flags, "--trainer.max_steps=400"], interrupt_step=392)
    custom_data = ["--data.name=custom", "--data.root=sheets"]
    tuning = ["--init_from=run", "--trainer.max_steps=8", "--data.batch_size=4"]
    train_twice("tuned", [*custom_data, *tuning, "--model.vision.frozen=true"], interrupt_step=4)
    fusevqa.FusionModel.from_pretrained("tuned/last.ckpt").save_pretrained("exported")
    sweep = ["--data.corruptions=contrast", "--data.severities=5"]
    systems = ["run/last.ckpt", "run/best", "exported", "prior", *CPU_FLAGS, "--gallery=0"]
    main(["eval", *systems, "--data.root=vqa", *sweep, "--out=results"])
    main(["eval", "exported", *CPU_FLAGS, *custom_data, "--gallery=0", "--out=results-sheets"])
    for directory in ["backbones", "tuned", *Path().glob("*/tensorboard")]:
        shutil.rmtree(directory, ignore_errors=True)


def write_hub_cache(cache_directory):
    """Write repositories in the layout of the hub's cache, so light exports load offline."""
    write_backbones(backbones := Path("backbones"))
    layers = TRANSFORMER_SIZES | {"intermediate_size": 8}
    tokens = {"vocab_size": 258, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.SiglipConfig(
        vision_config=layers | {"image_size": 16, "patch_size": 4},
        text_config=layers | tokens | {"max_position_embeddings": 48},
    )
    processor = transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16})
    for component in (transformers.SiglipModel(config), processor, byte_tokenizer()):
        component.save_pretrained(backbones / "towers")
    for backbone in list(backbones.iterdir()):
        repository = cache_directory / f"models--someone--{backbone.name}"
        shutil.move(backbone, repository / "snapshots" / REVISION)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(REVISION)
    backbones.rmdir()
    constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(cache_directory), True


def write_label_tables(directory):
    """Write custom data with mixed-case answers, and four distinct references per question."""
    directory.mkdir()
    labels = ["NaCl", "PN-204A", "KCl"] * 4
    for split in ("train", "val"):
        images = sorted(Path("vqa").glob(f"{split}2014/*"))
        rows = [
            f"../{image},{question},{label}|{label} {index}|{label} jar|{label} tin"
            for image, label in zip(images, labels, strict=True)
            for index, question in enumerate(["Which label?", "Which jar?"])
        ]
        (directory / f"{split}.csv").write_text("\n".join(["image,question,answers", *rows]))


def write_0_2_0(output_directory):
    write_colours(Path("vqa"), training_photos=12)
    write_label_tables(Path("labels"))
    write_hub_cache(output_directory / "hub")
    common = [f"--model.{role}.name=someone/{role}" for role in ("vision", "text", "decoder")]
    common += ["--data.root=vqa", "--data.batch_size=12", "--model.fusion.hidden_size=16"]
    common += ["--model.fusion.listed_answers=20", "--trainer.check_val_every_n_epoch=25"]
    frozen = ["--model.vision.frozen=true", "--model.text.frozen=true"]
    scorer = ["--scorer.epochs=30", "--scorer.lr=0.01", "--scorer.members=2"]
    teacher = ["--model.fusion.teacher=someone/towers", *scorer, "--trainer.max_steps=8"]
    grounded = ["--model.fusion.kind=grounded", "--model.vision.name=someone/towers", *scorer]
    grounded += ["--model.fusion.patch_scores=true", "--model.fusion.memory=20", *frozen]
    grounded += ["--model.decoder.frozen=true", "--trainer.max_steps=8"]
    lora = ["--model.vision.frozen=true", "--model.text.lora.r=2", "--model.decoder.lora.r=2"]
    train_twice("grounded", [*common, *grounded], interrupt_step=4)
    train_twice("teacher", [*common, *teacher, *frozen], interrupt_step=4)
    train_twice("teacher-unfrozen", [*common, *teacher], interrupt_step=4)
    train_twice("lora", [*common, *lora, "--trainer.max_steps=60"], interrupt_step=52)
    custom_data = ["--data.name=custom", "--data.root=labels"]
    tuning = ["--init_from=grounded", *custom_data, "--model.fusion.memory=24"]
    train_twice("tuned", [*common, *grounded, *tuning], interrupt_step=4)
    calibration = ["--calibrate_on=val", "--data.root=vqa", *CPU_FLAGS]
    main(["export", "grounded", "grounded-light", "--light=true", "--half=true", *calibration])
    main(["export", "teacher", "teacher-export"])
    main(["export", "lora", "lora-light", "--light=true"])
    main(["export", "tuned", "tuned-light", "--light=true"])
    runs = ["grounded", "teacher", "teacher-unfrozen", "lora", "tuned"]
    systems = [f"{run}/{weights}" for run in runs for weights in ("last.ckpt", "best")]
    systems += ["grounded-light", "teacher-export", "lora-light", "tuned-light"]
    main(["eval", *systems, *CPU_FLAGS, "--gallery=0", "--data.root=vqa", "--out=results"])
    main(["eval", "tuned-light", *CPU_FLAGS, "--gallery=0", *custom_data, "--out=results-labels"])
    for directory in Path().glob("*/tensorboard"):
        shutil.rmtree(directory)


WRITERS = {"0.1.0": write_0_1_0, "0.2.0": write_0_2_0}

if __name__ == "__main__":
    archive_path = Path(sys.argv[1]).absolute()
    # The prefix simulates a user name, which tests search for in the stored files.
    with tempfile.TemporaryDirectory(prefix="alice-") as directory:
        os.environ["FUSEVQA_CACHE"] = f"{directory}/cache"
        (output_directory := Path(directory, "stored")).mkdir()
        os.chdir(output_directory)
        WRITERS[fusevqa.__version__](output_directory)
        shutil.make_archive(str(archive_path).removesuffix(".tar.xz"), "xztar", output_directory)
