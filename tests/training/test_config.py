"""Option validation and resolution. CUDA graphs themselves are tested in tests/test_gpu.py."""

from dataclasses import asdict

import pytest
import yaml

from fusevqa.commands.train import parse_train_options
from fusevqa.models.fusion.config import ModelOptions, VisionOptions
from fusevqa.training.resolve import inherit_architecture, resolve_batch_size_and_epochs


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], False),
        (["--cuda_graphs=false"], False),
        (["--cuda_graphs=true"], True),
        (["--compile=true"], True),
        (["--trainer.accelerator=cuda", "--cuda_graphs=true"], True),
        (["--cuda_graphs=true", "--trainer.fast_paths=false"], False),
    ],
)
def test_cuda_graphs_are_opt_in(flags, expected):
    assert parse_train_options(["--config=tiny", *flags]).uses_cuda_graphs is expected


def test_null_in_a_saved_config_disables_cuda_graphs(tmp_path):
    config = asdict(parse_train_options(["--config=tiny"])) | {"cuda_graphs": None}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    assert not parse_train_options([f"--config={tmp_path / 'config.yaml'}"]).uses_cuda_graphs


@pytest.mark.parametrize(
    "flag", ["cuda_graphs=false", "model.gradient_checkpointing=true", "trainer.deterministic=true"]
)
def test_an_option_that_conflicts_with_compile_is_named(run_failing_command, flag):
    assert flag.split("=")[0] in run_failing_command(
        "train", "--config=tiny", "--compile=true", f"--{flag}"
    )


@pytest.mark.parametrize(
    ("question_count", "batch_size", "epochs"),
    [(1, 16, 30), (250, 16, 10), (1000, 64, 10), (3000, 128, 7), (400_000, 128, 4)],
)
def test_auto_batch_size_and_epochs_depend_on_the_dataset_size(question_count, batch_size, epochs):
    options = resolve_batch_size_and_epochs(
        parse_train_options(["--config=finetune"]), question_count
    )
    assert (options.data.batch_size, options.trainer.max_epochs) == (batch_size, epochs)


@pytest.mark.parametrize(("image_size", "expected"), [(None, 384), (256, 256)])
def test_fine_tuning_inherits_the_image_size_unless_it_is_set(image_size, expected):
    options, source = (
        ModelOptions(vision=VisionOptions(name="vit", image_size=size))
        for size in (image_size, 384)
    )
    assert inherit_architecture(options, source).vision.image_size == expected
