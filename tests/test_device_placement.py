"""Runs every fusion on a simulated CUDA device, which raises for a tensor on the wrong device."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from fusevqa.data.options import DataOptions
from fusevqa.evaluation.system import Context
from fusevqa.models.execution.cached_inputs import build_collator
from fusevqa.models.fusion.fusions import FUSIONS
from fusevqa.models.fusion.fusions.ensemble import ClassifierEnsemble
from fusevqa.models.fusion.fusions.initialization import TrainingData
from fusevqa.models.fusion.fusions.standard import PooledFusion
from fusevqa.models.fusion_system import FusionSystem
from fusevqa.models.ranking.calibration import UNCALIBRATED, fit_to_answers
from tests.models.execution.equivalence import enable_all_fast_paths
from tests.samples import (
    CPU_DEVICE_OPTIONS,
    CPU_HARDWARE,
    TINY_DUAL_ENCODER,
    build_tiny_model,
    make_split_batches,
    read_dataset_split,
)
from tests.simulated_cuda import DevicePlacementError, SimulatedCuda

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory' argument is set")

CUDA_HARDWARE = replace(CPU_HARDWARE, device=torch.device("cuda"))
ENCODERS = ("vision", "text")
MODEL_ARGUMENTS = {kind: {"kind": kind} for kind in FUSIONS} | {
    "teacher": {"frozen": ENCODERS, "fusion": {"teacher": TINY_DUAL_ENCODER}},
    "vqav2": {"kind": "attention", "fusion": {"classifier": True, "word_embeddings": True}},
    "match_and_product": {"match": True, "fusion": {"product": 8}},
    "patch_scores_and_memory": {
        "kind": "grounded",
        "frozen": ENCODERS,
        "fusion": {"patch_scores": True, "memory": 20},
    },
}


class MisplacedFusion(PooledFusion):
    def forward(self, *inputs):
        prefix = super().forward(*inputs)
        return prefix + torch.zeros(prefix.shape)


@pytest.fixture(autouse=True)
def _simulate_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda *_: None)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)  # No pinning thread.
    with SimulatedCuda():
        yield


@pytest.fixture(params=[True, False], ids=["fast", "plain"])
def hardware(request):
    return replace(CUDA_HARDWARE, fast_paths=request.param)


@pytest.fixture
def split(color_dataset_root):
    return read_dataset_split(color_dataset_root).with_images()


def initialize_model(arguments, split, hardware):
    """Run the stages that precede a run's first step. Return the model and a batch's inputs."""
    model = enable_all_fast_paths(build_tiny_model(**arguments), hardware)
    (batch,) = make_split_batches(split, len(split))
    collate = build_collator(model, [batch], hardware)
    inputs = collate(batch, [references[0] for references in split.get_column("references")])
    training_data = TrainingData(
        options=model.options,
        split=split,
        collate=collate,
        hardware=hardware,
        batch_size=len(split),
        is_fine_tuning=False,
        iterate_first_epoch=lambda: [inputs],
    )
    model.initialize_from_data(training_data)
    return model.train(), hardware.to_device(inputs)


@pytest.mark.parametrize("name", MODEL_ARGUMENTS)
def test_initialization_and_training_steps_stay_on_the_device(split, hardware, name):
    model, inputs = initialize_model(MODEL_ARGUMENTS[name], split, hardware)
    losses = [model(inputs).loss]
    if model.options.fusion.has_scorer:
        ensemble = ClassifierEnsemble(model, 2)
        losses += [ensemble.compute_loss(member, inputs) for member in ensemble.members]
        ensemble.merge()
    assert all(tensor.is_cuda for tensor in (*losses, *model.parameters(), *model.buffers()))


@pytest.mark.parametrize("name", MODEL_ARGUMENTS)
def test_decoding_and_calibration_stay_on_the_device(split, hardware, name, tmp_path):
    arguments = MODEL_ARGUMENTS[name] | {"max_answer_tokens": 6}
    initialize_model(arguments, split, hardware)[0].save_pretrained(tmp_path)
    context = Context(CPU_DEVICE_OPTIONS, DataOptions(), seed=0)
    vars(context)["hardware"] = hardware
    (batch,) = make_split_batches(split, len(split))
    system = FusionSystem(context, str(tmp_path))

    (answers,) = system.answer([batch])
    assert fit_to_answers(split, answers) != UNCALIBRATED

    choices = ["red", "pink"]  # Only the first is in a classifier's vocabulary.
    (rankings,) = system.rank([replace(batch, choices=[choices] * len(split))], top_k=2)
    assert {frozenset(ranking) for ranking in rankings} == {frozenset(choices)}

    (rankings,) = FusionSystem(context, str(tmp_path), beams=3).rank([batch], top_k=2)
    assert list(map(bool, rankings)) == [True] * len(split)


def test_a_fusion_that_omits_the_device_is_caught(split, hardware):
    arguments = {"fusion": {"class_path": f"{__name__}.MisplacedFusion"}}
    model, inputs = initialize_model(arguments, split, hardware)
    with pytest.raises(DevicePlacementError, match="add got tensors on both cuda and cpu"):
        model(inputs)


@pytest.mark.parametrize(
    "operation",
    [
        lambda indices: torch.cat([indices, torch.arange(2)]),
        lambda indices: functional.embedding(indices, torch.ones(2, 2)),
        lambda indices: torch.ones(2)[indices],
        lambda indices: indices.index_select(0, indices.cpu()),
        lambda indices: indices.numpy(),
        lambda indices: torch.rand(2, device=indices.device, generator=torch.Generator()),
    ],
)
def test_simulation_rejects_what_cuda_rejects(operation):
    operation(torch.arange(2))
    with pytest.raises(DevicePlacementError):
        operation(torch.arange(2, device="cuda"))
