"""`model.fusion.teacher`: linear maps from two unaligned encoders into a dual encoder's space."""

import shutil

import pytest
import torch
from torch.nn import functional

import fusevqa
from fusevqa.commands.main import main
from fusevqa.models.fusion.fusions.alignment import Alignment
from fusevqa.models.fusion.fusions.classifier import format_answer_prompts
from fusevqa.models.fusion.fusions.initialization import list_most_frequent_answers
from fusevqa.models.fusion.fusions.standard import PooledFusion
from fusevqa.models.fusion.model import FusionModel
from tests.samples import (
    FIRST_IMAGE_PATH,
    TINY_DUAL_ENCODER,
    make_split_batches,
    make_train_command,
    read_dataset_split,
    read_predicted_answers,
    run_eval_command,
)
from tests.tiny_backbones import save_tiny_backbone
from tests.training.helpers import FROZEN_ENCODER_FLAGS, TEACHER_FLAGS


class FusionWrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, image_features, *args):
        return self.inner(image_features._replace(vectors=image_features.vectors.flip(1)), *args)


class WrappedFusionModel(FusionModel):
    def __init__(self, options, backbones):
        super().__init__(options, backbones)
        self.fusion = FusionWrapper(self.fusion)


class CustomFusion(PooledFusion):
    pass


@pytest.mark.parametrize("teacher_width", [24, 900])
def test_aligned_cosines_correlate_with_the_teachers_on_held_out_pairs(teacher_width):
    torch.manual_seed(teacher_width)
    images, questions = torch.randn(2, 3000, 8)
    projection, offsets = torch.randn(8, teacher_width), 5 * torch.randn(2, teacher_width)
    teacher = images @ projection + offsets[0], questions @ projection + offsets[1]
    student = images @ torch.randn(8, 40), questions @ torch.randn(8, 30)
    alignment = Alignment(40, 30)
    alignment.photo.fit(student[0][:2000], teacher[0][:2000])
    alignment.question.fit(student[1][:2000], teacher[1][:2000])
    actual = functional.cosine_similarity(*alignment(*(vectors[2000:] for vectors in student)))
    expected = functional.cosine_similarity(images @ projection, questions @ projection)[2000:]
    assert torch.corrcoef(torch.stack([actual, expected]))[0, 1] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["siglip", "clip"])
def test_the_teacher_is_needed_only_for_initialization(color_dataset_root, tmp_path, model_type):
    teacher = shutil.copytree(
        save_tiny_backbone(tmp_path, model_type), tmp_path / "private/teacher"
    )
    flags, run_dir = [f"--model.fusion.teacher={teacher}", *FROZEN_ENCODER_FLAGS], tmp_path / "run"
    main(make_train_command(color_dataset_root, run_dir, *flags, "--trainer.max_steps=2"))
    shutil.rmtree(teacher)
    main(make_train_command(color_dataset_root, run_dir, *flags, "--trainer.max_steps=4"))
    tuning_flags = [f"--init_from={run_dir}", "--trainer.max_steps=1", *FROZEN_ENCODER_FLAGS]
    main(make_train_command(color_dataset_root, tmp_path / "tuned", *tuning_flags))
    models = map(FusionModel.from_pretrained, (run_dir, tmp_path / "tuned"))
    torch.testing.assert_close(*(model.fusion.alignment.state_dict() for model in models))
    assert not any(b"private" in path.read_bytes() for path in run_dir.glob("best/*.*"))
    assert b"private" not in (run_dir / "last.ckpt").read_bytes()
    run_eval_command(color_dataset_root, tmp_path / "fast", run_dir)
    run_eval_command(color_dataset_root, tmp_path / "plain", run_dir, "--trainer.fast_paths=false")
    assert read_predicted_answers(tmp_path / "fast/raw/run.json") == read_predicted_answers(
        tmp_path / "plain/raw/run.json"
    )


@pytest.mark.slow
def test_the_classifier_of_a_wrapped_fusion_learns_the_answers(color_dataset_root, tmp_path):
    flags = ["--scorer.epochs=1", "--scorer.min_steps=50", "--scorer.lr=0.01", "--scorer.members=2"]
    flags += ["--data.batch_size=48", f"--model.class_path={__name__}.WrappedFusionModel"]
    main(make_train_command(color_dataset_root, tmp_path / "run", *TEACHER_FLAGS, *flags))
    assert (
        run_eval_command(color_dataset_root, tmp_path / "out", tmp_path / "run")["systems"][0][
            "accuracy"
        ]
        > 80
    )


def test_the_answer_map_approximates_the_teachers_embeddings(color_dataset_root, tmp_path):
    main(make_train_command(color_dataset_root, tmp_path, *TEACHER_FLAGS))
    model = FusionModel.from_pretrained(tmp_path)
    answers = list_most_frequent_answers(read_dataset_split(color_dataset_root, "train"), 20)
    prompts = model.preprocessor.prompts(format_answer_prompts(answers))
    actual = model.fusion.embed_answers(model, prompts)
    expected = model.fusion.scorer.vectors[: len(answers)]
    centered = actual - actual.mean(dim=0), expected - expected.mean(dim=0)
    assert functional.cosine_similarity(*centered).mean() > 0.7
    predictor = fusevqa.load(tmp_path)
    answer = predictor.ask(
        color_dataset_root / FIRST_IMAGE_PATH, "What color is it?", choices=["tan", "teal"]
    )
    assert answer.log_probability > -10


def test_the_cosine_is_standardized_before_the_thresholds(color_dataset_root, tmp_path):
    main(make_train_command(color_dataset_root, tmp_path, *TEACHER_FLAGS))
    model, cosines = FusionModel.from_pretrained(tmp_path), []
    model.fusion.match.register_forward_hook(
        lambda layer, args, _: cosines.append(args[0] * layer.scale)
    )
    (batch,) = make_split_batches(
        read_dataset_split(color_dataset_root, "train").with_images(), 100
    )
    model.answer(model.preprocessor.collate(batch))
    assert cosines[0].std(correction=0) == pytest.approx(1, abs=0.01)


def test_an_invalid_teacher_is_rejected_before_anything_is_written(
    color_dataset_root, tmp_path, run_failing_command
):
    command = make_train_command(color_dataset_root, tmp_path / "run", *FROZEN_ENCODER_FLAGS)
    for name in ("random:tiny", save_tiny_backbone(tmp_path, "dinov2")):
        assert "not a SigLIP or CLIP model" in run_failing_command(
            *command, f"--model.fusion.teacher={name}"
        )
    conflicting_flags = f"--model.fusion.teacher={TINY_DUAL_ENCODER}", "--model.fusion.match=true"
    assert "Remove one of them" in run_failing_command(*command, *conflicting_flags)
    assert not list(tmp_path.glob("run/*"))


def test_resuming_without_the_teacher_option_is_rejected(
    color_dataset_root, tmp_path, run_failing_command
):
    command = make_train_command(
        color_dataset_root, tmp_path, "--trainer.max_steps=1", *FROZEN_ENCODER_FLAGS
    )
    main([*command, f"--model.fusion.teacher={TINY_DUAL_ENCODER}"])
    assert "model.fusion.teacher" in run_failing_command(*command)


def test_a_new_fusion_on_trained_backbones_is_aligned(
    trained_run_directory, color_dataset_root, tmp_path
):
    flags = [
        f"--init_from={trained_run_directory}",
        f"--model.fusion.teacher={TINY_DUAL_ENCODER}",
        "--trainer.max_steps=1",
    ]
    flags += [*FROZEN_ENCODER_FLAGS, f"--model.fusion.class_path={__name__}.CustomFusion"]
    main(make_train_command(color_dataset_root, tmp_path, *flags))
    assert FusionModel.from_pretrained(tmp_path).fusion.alignment.photo.matrix.any()


@pytest.mark.parametrize(
    "flag", ["--model.vision.frozen=false", "--model.text.frozen=false", "--model.text.lora.r=2"]
)
def test_a_teacher_with_trainable_encoders_is_rejected(
    color_dataset_root, tmp_path, run_failing_command, flag
):
    message = run_failing_command(
        *make_train_command(color_dataset_root, tmp_path / "run", *TEACHER_FLAGS, flag)
    )
    assert "--model.vision.frozen true and --model.text.frozen true" in message
    assert not (tmp_path / "run").exists()


def test_fine_tuning_cannot_unfreeze_teacher_aligned_encoders(
    color_dataset_root, tmp_path, run_failing_command
):
    main(make_train_command(color_dataset_root, tmp_path / "run", *TEACHER_FLAGS))
    command = make_train_command(
        color_dataset_root, tmp_path / "tuned", f"--init_from={tmp_path / 'run'}"
    )
    assert "--model.fusion.teacher" in run_failing_command(*command)
