"""`model.fusion.classifier`, and the warm-up on cached features that its stage provides."""

import pytest
import torch

import fusevqa
from fusevqa.commands.main import main
from fusevqa.commands.train import parse_train_options
from fusevqa.configs import find_config
from fusevqa.models.execution.fast_paths import list_supported_paths
from fusevqa.models.fusion.fusions.classifier import build_vocabulary_entries, format_answer_prompts
from fusevqa.models.fusion.model import FusionModel
from fusevqa.models.fusion.preprocessing import CachedFeatures
from fusevqa.training.modules import ClassifierModule, FusionModule
from tests.interruptions import SimulatedCrash, diff_runs
from tests.samples import CPU_HARDWARE, build_tiny_model, make_train_command, run_eval_command
from tests.tiny_backbones import save_tiny_backbone
from tests.training.helpers import FROZEN_ENCODER_FLAGS, train_in_process, train_until_crash
from tests.training.test_classifier import crash_classifier_at

VQAV2_FLAGS = (
    "--model.fusion.kind=attention",
    "--model.fusion.word_embeddings=true",
    "--model.fusion.classifier=true",
    "--model.fusion.listed_answers=20",
    "--scorer.epochs=1",
)


class QuestionOnlyFusion(torch.nn.Module):
    def __init__(self, options, widths):
        super().__init__()
        self.to_prefix = torch.nn.Linear(widths.question_vector, widths.decoder)

    def forward(self, photos, questions, photo_of_question):
        return self.to_prefix(questions.vectors)[:, None]


class NegatedPrefixModel(FusionModel):
    def fuse(self, photos, questions, photo_of_question):
        prefix = super().fuse(photos, questions, photo_of_question)
        return prefix._replace(own=prefix.own._replace(values=-prefix.own.values))


class AddedWeightsModel(FusionModel):
    def __init__(self, options, backbones):
        super().__init__(options, backbones)
        self.offset = torch.nn.Parameter(torch.zeros(self.text.config.hidden_size))

    def encode_questions(self, token_ids):
        questions = super().encode_questions(token_ids)
        return questions._replace(vectors=questions.vectors + self.offset)


def test_the_daquar_recipe_has_the_model_of_vqav2():
    vqav2, daquar, ablation = (
        parse_train_options([f"--config={find_config(name)}"])
        for name in ("vqav2", "daquar_vit_bert", "ablation")
    )
    assert daquar.model == vqav2.model
    assert ablation.model.fusion == vqav2.model.fusion


@pytest.mark.slow
def test_the_classifier_stage_alone_ranks_fusions(color_dataset_root, tmp_path):
    flags = [*VQAV2_FLAGS, "--scorer.epochs=60", "--scorer.lr=0.01", "--trainer.max_steps=1"]
    flags += FROZEN_ENCODER_FLAGS
    custom_flag = f"--model.fusion.class_path={__name__}.QuestionOnlyFusion"
    for name, extra_flags in {"attention": [], "blind": [custom_flag]}.items():
        main(make_train_command(color_dataset_root, tmp_path / name, *flags, *extra_flags))
    results = run_eval_command(
        color_dataset_root, tmp_path / "out", tmp_path / "attention", tmp_path / "blind"
    )
    attention, blind = (system["accuracy"] for system in results["systems"])
    assert attention > blind + 15


def test_trainable_encoders_are_cached_for_the_classifier_and_then_trained(
    color_dataset_root, tmp_path, monkeypatch
):
    is_cached = {ClassifierModule: set(), FusionModule: set()}
    initial_weights = {}

    def record_inputs(module, batch, batch_idx):
        inputs = batch.inputs.pixels, batch.inputs.questions
        is_cached[type(module)] |= {isinstance(field, CachedFeatures) for field in inputs}
        if isinstance(module, FusionModule) and not initial_weights:
            assert all(layer.training for layer in module.model.children())
            assert module.model.fast_paths.enabled == list_supported_paths(CPU_HARDWARE)
            weights = module.model.named_parameters()
            initial_weights.update((name, weight.detach().clone()) for name, weight in weights)

    for module_class in is_cached:
        monkeypatch.setattr(module_class, "on_train_batch_start", record_inputs)
    train_in_process(color_dataset_root, tmp_path, *VQAV2_FLAGS, "--trainer.max_steps=3")
    assert is_cached == {ClassifierModule: {True}, FusionModule: {False}}
    weights = FusionModel.from_pretrained(tmp_path).named_parameters()
    changed_parts = {
        name.partition(".")[0]
        for name, weight in weights
        if not torch.equal(weight, initial_weights[name])
    }
    assert changed_parts == {"vision", "text", "decoder", "fusion", "prefix_classifier"}


@pytest.mark.slow
def test_resume_after_crashes_in_both_stages_is_exact(color_dataset_root, tmp_path, monkeypatch):
    flags = *VQAV2_FLAGS, "--scorer.epochs=2", "--trainer.max_steps=8"
    reference = train_in_process(color_dataset_root, tmp_path / "reference", *flags)
    with monkeypatch.context() as patch:
        crash_classifier_at(17, patch)
        with pytest.raises(SimulatedCrash):
            train_in_process(color_dataset_root, tmp_path / "resumed", *flags)
    for step in (1, 6):
        train_until_crash(color_dataset_root, tmp_path / "resumed", step, *flags)
    resumed = train_in_process(color_dataset_root, tmp_path / "resumed", *flags)
    assert not diff_runs(reference, resumed)


@pytest.mark.slow
def test_an_export_fine_tunes_and_scores_new_choices(color_dataset_root, tmp_path):
    flags = "--trainer.max_steps=2", "--scorer.epochs=1"
    source = train_in_process(color_dataset_root, tmp_path / "source", *VQAV2_FLAGS, *flags)
    main(["export", str(source), str(tmp_path / "export"), "--half=true"])
    init_flag = f"--init_from={tmp_path / 'export'}"
    tuned = train_in_process(
        color_dataset_root, tmp_path / "tuned", init_flag, *flags, "--scorer.epochs=auto"
    )
    assert FusionModel.from_pretrained(tuned).prefix_classifier.scorer.is_occupied.any()
    image = next(color_dataset_root.rglob("*.jpg"))
    answers = fusevqa.load(tuned).ask(image, "What color?", choices=["red", "magenta"], top_k=2)
    # The decoder alone would give a 9-token answer a probability near 256 ** -9.
    assert min(answer.log_probability for answer in answers) > -15


def test_the_classifier_reads_the_prefix_that_an_override_of_fuse_returns(batch):
    model = build_tiny_model(kind="attention", fusion={"classifier": True})
    torch.nn.init.normal_(model.prefix_classifier.scorer.vectors)
    inputs = model.preprocessor.collate(batch)
    scores = model.prefix_of(inputs).answer_scores.scores
    model.__class__ = NegatedPrefixModel
    assert scores.abs().min() > 0
    torch.testing.assert_close(model.prefix_of(inputs).answer_scores.scores, -scores)


def test_a_fusion_with_its_own_classifier_gets_no_second_one():
    model = build_tiny_model(kind="grounded", fusion={"classifier": True})
    assert model.answer_classifier is model.fusion


def test_word_embeddings_do_not_depend_on_padding(batch):
    plain, model = (build_tiny_model(fusion={"word_embeddings": flag}) for flag in (False, True))
    short, long = "Why?", "What color is the large square?"
    alone, padded = (model.preprocessor.questions(texts) for texts in ([short], [short, long]))
    vector = model.encode_questions(alone).vectors[0]
    torch.testing.assert_close(model.encode_questions(padded).vectors[0], vector, atol=1e-4, rtol=0)
    assert torch.cosine_similarity(plain.encode_questions(alone).vectors[0], vector, dim=0) < 0.99


def test_the_classifier_stage_trains_weights_that_a_subclass_adds(color_dataset_root, tmp_path):
    flags = [f"--model.class_path={__name__}.AddedWeightsModel", "--model.fusion.lr=0"]
    train_in_process(color_dataset_root, tmp_path, *VQAV2_FLAGS, *flags, "--trainer.max_steps=1")
    assert FusionModel.from_pretrained(tmp_path).offset.abs().max() > 0


@pytest.mark.slow
def test_another_fusion_class_may_drop_the_classifier(color_dataset_root, tmp_path):
    flags = [*FROZEN_ENCODER_FLAGS, "--trainer.max_steps=1"]
    source = train_in_process(color_dataset_root, tmp_path / "source", *VQAV2_FLAGS, *flags)
    flags += [f"--init_from={source}", f"--model.fusion.class_path={__name__}.QuestionOnlyFusion"]
    tuned = train_in_process(color_dataset_root, tmp_path / "tuned", *flags)
    assert FusionModel.from_pretrained(tuned).prefix_classifier is None


@torch.no_grad()
def test_new_answers_are_embedded_as_before_the_text_encoder_trained():
    model = build_tiny_model(fusion={"classifier": True})
    classifier, preprocessor = model.prefix_classifier, model.preprocessor

    def embed(answers):
        return classifier.embed_answers(model, preprocessor.prompts(format_answer_prompts(answers)))

    vocabulary, new_answers = ["red", "green", "yes", "no", "2"], ["pink", "3"]
    expected = embed(new_answers)
    entries = build_vocabulary_entries(vocabulary, embed(vocabulary), preprocessor)
    classifier.scorer.add_answers(entries)
    torch.testing.assert_close(embed(new_answers), expected)
    model.text.encoder.layer[-1].output.LayerNorm.bias.normal_(std=0.2)
    prompts = preprocessor.prompts(format_answer_prompts(new_answers))
    uncorrected = torch.nn.functional.normalize(model.encode_questions(prompts).vectors)
    assert (embed(new_answers) - expected).norm() < 0.2 * (uncorrected - expected).norm()


@pytest.mark.parametrize("model_type", ["siglip", "clip"])
def test_attention_freezes_exactly_the_unused_pooling_head(batch, tmp_path, model_type):
    model = build_tiny_model(kind="attention", vision=save_tiny_backbone(tmp_path, model_type))
    trainable = {name for name, weight in model.vision.named_parameters() if weight.requires_grad}
    model.requires_grad_()
    model(model.preprocessor.collate(batch, batch.question_types)).loss.backward()
    weights = model.vision.named_parameters()
    assert trainable == {name for name, weight in weights if weight.grad is not None}
