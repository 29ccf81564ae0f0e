"""An edit to the model's source takes effect, with or without the fast paths and a full cache."""

import ast
import builtins
import gc
import inspect
import json
import os
import shutil
import subprocess
import sys
import textwrap
from itertools import cycle
from types import FunctionType

import numpy as np
import pytest
import torch
from lightning_utilities.core.apply_func import apply_to_collection

from fusevqa import FusionModel, Prefix
from fusevqa.models.execution.cached_inputs import build_collator
from fusevqa.models.execution.fast_paths import FastPath, list_supported_paths
from fusevqa.models.fusion.fusions import FUSIONS
from fusevqa.models.fusion.fusions.standard import PooledFusion
from fusevqa.models.fusion.preprocessing import ImagePreprocessor
from tests.models.execution.equivalence import enable_all_fast_paths
from tests.samples import (
    CPU_HARDWARE,
    REPO_ROOT,
    build_tiny_model,
    make_train_command,
    run_eval_command,
)

ENCODERS = ("vision", "text")
TRAINING_SCRIPT = """
import json, sys
from lightning.pytorch import Callback
from fusevqa.commands.train import parse_train_options
from fusevqa.training.train import train

class Reporter(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        paths = list(module.model.fast_paths.enabled)
        print(json.dumps([outputs["loss"].item(), paths, type(batch.inputs.pixels).__name__]))

train(parse_train_options(sys.argv[2:]), [Reporter()])
"""


def replace_source(monkeypatch, function, edit_source):
    """Recompile `function` from edited source, which is what editing its file would do."""
    function = inspect.unwrap(function)
    source = textwrap.dedent(inspect.getsource(function))
    edited_source = edit_source(source)
    assert edited_source != source
    constants = compile(edited_source, "<edited>", "exec").co_consts
    (code,) = (value for value in constants if getattr(value, "co_name", "") == function.__name__)
    monkeypatch.setattr(function, "__code__", code)


def edit_function(monkeypatch, function, old, new):
    replace_source(monkeypatch, function, lambda source: source.replace(old, new))


def run_training_step(model, batch, *, fast):
    """Return the logits and the fusion's gradient, with the caches filled first if `fast`."""
    collate = model.preprocessor.collate
    if fast:
        model.enable_fast_paths(CPU_HARDWARE, training=True)
        collate = build_collator(model, [batch], CPU_HARDWARE)
    torch.manual_seed(0)
    model.training = True  # Without dropout in its layers.
    output = model(collate(batch, batch.question_types))
    model.training = False
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(output.loss, weights, materialize_grads=True)
    model.disable_fast_paths()
    return output.logits, torch.cat([gradient.flatten() for gradient in gradients])


def assert_edit_takes_effect(model, batch, original_results):
    expected = run_training_step(model, batch, fast=False)
    assert not all(map(torch.equal, expected, original_results))
    actual = run_training_step(model, batch, fast=True)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def perturb(value):
    def perturb_array(array):
        if array.dtype in (torch.uint8, np.uint8):
            return array // 2
        if isinstance(array, torch.Tensor) and array.is_floating_point() and array.ndim:
            return array + 0.3 * torch.arange(array.shape[-1]).sin()
        return array

    return apply_to_collection(value, (torch.Tensor, np.ndarray), perturb_array)


def perturb_return_values(source):
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Return) and node.value:
            node.value = ast.Call(ast.Name("perturb"), [node.value])
    return ast.unparse(tree)


def list_plain_helpers(model, batch):
    """Return every function of the model's package that returns data in a plain forward pass."""
    code_objects = {}

    def record_return(frame, event, value):
        code = frame.f_code
        is_model_code = "models/fusion/" in code.co_filename and "<" not in code.co_qualname
        if event == "return" and is_model_code and repr(perturb(value)) != repr(value):
            code_objects[code] = None

    sys.setprofile(record_return)
    try:
        with torch.no_grad():
            model(model.preprocessor.collate(batch, batch.question_types))
    finally:
        sys.setprofile(None)
    gc.unfreeze()
    referrers = gc.get_referrers(*code_objects)
    gc.freeze()
    return [function for function in referrers if isinstance(function, FunctionType)]


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [(), ENCODERS], ids=["trainable", "cached"])
@pytest.mark.parametrize("kind", FUSIONS)
def test_edit_to_any_helper_takes_effect(batch, kind, frozen, monkeypatch, subtests):
    monkeypatch.setattr(builtins, "perturb", perturb, raising=False)
    model = build_tiny_model(frozen, kind)
    original_results = run_training_step(model, batch, fast=True)  # This fills the caches.
    helpers = list_plain_helpers(model, batch)
    names = {helper.__name__ for helper in helpers}
    assert names >= {"forward", "to_padded", "encode_images", "encode_padded_questions", "resize"}
    for helper in helpers:
        with subtests.test(helper.__qualname__), pytest.MonkeyPatch.context() as patch:
            replace_source(patch, helper, perturb_return_values)
            assert_edit_takes_effect(model, batch, original_results)
    # No edit has poisoned the original cache.
    torch.testing.assert_close(run_training_step(model, batch, fast=True), original_results)


@pytest.mark.parametrize(
    ("kind", "function", "old", "new", "disabled_path"),
    [
        pytest.param(
            "tokens",
            Prefix.to_padded,
            "self.shared.index_select",
            "self.shared.detach().index_select",
            FastPath.PACKED_DECODER,
            id="only the gradient changes",
        ),
        pytest.param(
            "pooled",
            FusionModel.compute_padded_logits,
            "[embeddings, ",
            "[embeddings + self.training * torch.arange(32), ",
            FastPath.PACKED_DECODER,
            id="only training changes",
        ),
        pytest.param(
            "pooled",
            FusionModel.encode_photos,
            "processor, pixels, grid",
            "processor, pixels.flip(-1) if self.training else pixels, grid",
            FastPath.FEATURE_CACHE,
            id="augmentation in the encoder",
        ),
        pytest.param(
            "pooled",
            ImagePreprocessor.__call__,
            "torch.from_numpy(pixels)",
            "torch.from_numpy(pixels).roll(int(torch.randint(1, 9, ())), -1)",
            FastPath.FEATURE_CACHE,
            id="random augmentation in the preprocessor",
        ),
        pytest.param(
            "pooled",
            FusionModel.forward,
            "self.encode(inputs)",
            "self.encode(inputs._replace(pixels=inputs.pixels.flip(-1)))",
            FastPath.FEATURE_CACHE,
            id="forward reads the pixels",
        ),
        pytest.param(
            "pooled",
            PooledFusion.forward,
            "photos.vectors",
            "photos.vectors + photos.tokens.sum(dim=1)",
            FastPath.SKIP_IMAGE_TOKENS,
            id="a fusion reads undeclared tokens",
        ),
    ],
)
def test_edit_that_a_fast_path_would_bypass_disables_it(
    batch, monkeypatch, capsys, kind, function, old, new, disabled_path
):
    model = build_tiny_model(ENCODERS, kind)
    original_results = run_training_step(model, batch, fast=True)
    capsys.readouterr()
    edit_function(monkeypatch, function, old, new)
    assert_edit_takes_effect(model, batch, original_results)
    notices = [line for line in capsys.readouterr().err.splitlines() if "fast path" in line]
    assert len(notices) == 1
    assert f"Disabled the fast path {disabled_path}" in notices[0]


@pytest.mark.parametrize(
    ("function", "old", "new"),
    [
        (
            ImagePreprocessor.__call__,
            "torch.from_numpy(pixels)",
            "torch.from_numpy(pixels).flip([-1] * next(coin_flips))",
        ),
        (
            FusionModel.forward,
            "self.encode(inputs)",
            "self.encode(inputs._replace(pixels=inputs.pixels.flip(-1)) "
            "if torch.rand(()) < 1e-9 else inputs)",
        ),
    ],
    ids=["from a private generator", "too rare for the probe to apply"],
)
def test_random_augmentation_disables_the_cache(monkeypatch, function, old, new):
    monkeypatch.setattr(builtins, "coin_flips", cycle([0, 0, 0, 0, 1]), raising=False)
    edit_function(monkeypatch, function, old, new)
    model = build_tiny_model(ENCODERS)
    model.enable_fast_paths(CPU_HARDWARE, training=True)
    disabled = set(list_supported_paths(CPU_HARDWARE)) - set(model.fast_paths.enabled)
    assert disabled == {FastPath.FEATURE_CACHE}


def test_noise_on_cached_features_keeps_the_cache(monkeypatch):
    noisy = "photos.vectors + torch.randn_like(photos.vectors)"
    edit_function(monkeypatch, PooledFusion.forward, "photos.vectors", noisy)
    enable_all_fast_paths(build_tiny_model(ENCODERS))


def test_cached_input_used_as_pixels_names_the_flag(batch):
    model = enable_all_fast_paths(build_tiny_model(ENCODERS))
    with pytest.raises(AttributeError, match=r"cached features.*--trainer\.fast_paths false"):
        build_collator(model, [batch], CPU_HARDWARE)(batch).pixels.flip(-1)


def test_edited_encoder_gets_a_cache_of_its_own(batch, monkeypatch, capsys):
    model = build_tiny_model(ENCODERS)
    original_results = run_training_step(model, batch, fast=True)
    edit_function(
        monkeypatch,
        FusionModel.encode_photos,
        "processor, pixels, ",
        "processor, pixels.flip(-1), ",
    )
    assert_edit_takes_effect(model, batch, original_results)
    assert "fast path" not in capsys.readouterr().err


def test_edit_to_plain_search_takes_effect(batch, monkeypatch):
    model = build_tiny_model()
    inputs = model.preprocessor.collate(batch)
    original_answers = model.answer(inputs)
    edit_function(monkeypatch, FusionModel.search, "embeds=embeddings", "embeds=-embeddings")
    expected = model.answer(inputs)
    model.enable_fast_paths(CPU_HARDWARE)
    assert model.answer(inputs) == expected != original_answers


def test_edit_to_answer_reaches_the_evaluator(
    trained_run_directory, color_dataset_root, tmp_path, monkeypatch
):
    edit_function(monkeypatch, FusionModel.answer, "answers[0] for", '"edited" for')
    run_eval_command(color_dataset_root, tmp_path, f"edited={trained_run_directory}")
    predictions = json.loads((tmp_path / "raw/edited.json").read_text())
    assert {prediction["answer"] for prediction in predictions} == {"edited"}


def test_nondeterministic_model_gets_one_notice(monkeypatch, capsys):
    noise = (
        "photos.vectors * torch.tensor(__import__('random').SystemRandom().choices([0, 9], k=32))"
    )
    edit_function(monkeypatch, PooledFusion.forward, "photos.vectors", noise)
    model = build_tiny_model()
    model.enable_fast_paths(CPU_HARDWARE)
    assert not model.fast_paths.enabled
    assert capsys.readouterr().err.count("fast path") == 1


@pytest.mark.slow
def test_edits_to_a_checkout(color_dataset_root, tmp_path):
    """A comment keeps every fast path and the cache, and a change to `Prefix` alters the loss."""
    checkout = tmp_path / "checkout"
    ignore = shutil.ignore_patterns("starter", "__pycache__")
    shutil.copytree(REPO_ROOT / "fusevqa", checkout / "fusevqa", ignore=ignore)

    def edit_file(name, old, new):
        path = checkout / "fusevqa/models/fusion" / name
        assert path.read_text().count(old) == 1
        path.write_text(path.read_text().replace(old, new))

    def train_one_step(name):
        flags = [
            "--model.fusion.kind=tokens",
            "--model.vision.frozen=true",
            "--trainer.max_steps=1",
        ]
        command = make_train_command(color_dataset_root, tmp_path / name, *flags)
        process = subprocess.run(
            [sys.executable, "-c", TRAINING_SCRIPT, *command],
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": str(checkout)},
            capture_output=True,
            text=True,
            check=True,
        )
        return json.loads(process.stdout), process.stderr

    original, log = train_one_step("original")
    assert original[1:] == [list_supported_paths(CPU_HARDWARE), "CachedFeatures"]
    assert "Encoding images" in log

    line = "        images, questions = self.encode(inputs)\n"
    edit_file("model.py", line, f"        # A comment.\n{line}")
    commented, log = train_one_step("commented")
    assert commented == original
    assert "Encoding images" not in log

    edit_file("tensors.py", ").concat(self.own)", ").concat(Padded(-self.own[0], self.own[1]))")
    edited, log = train_one_step("edited")
    assert edited[0] != pytest.approx(original[0], rel=1e-3)
    assert set(original[1]) - set(edited[1]) == {"packed_decoder", "packed_search"}
    assert "Disabled the fast path packed_decoder" in log
