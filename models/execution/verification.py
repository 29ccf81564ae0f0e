"""Compares a model's fast paths with its plain code by value, on a small generated batch.

This is what makes an edit to the plain code take effect: the fast path no longer matches it, and is
disabled. The comparison runs in fp32 without dropout, and changes no state.
"""

import copy
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from fusevqa.console import log_info
from fusevqa.data.batches import Batch
from fusevqa.errors import InputError, summarize_error
from fusevqa.models.execution.cached_inputs import collate_with_features, list_cacheable_roles
from fusevqa.models.execution.fast_paths import FastPath, find_override
from fusevqa.models.execution.probe import (
    PROBE_ANSWERS,
    create_probe_batch,
    is_close,
    move_to_model_device,
    set_eval_mode,
)
from fusevqa.models.fusion.preprocessing import Inputs

if TYPE_CHECKING:
    from fusevqa.models.fusion.model import FusionModel

_GENERATED_TOKEN_COUNT = 3
_COLLATION_COUNT = 10


def filter_equivalent_paths(
    model: "FusionModel", paths: Sequence[FastPath], *, training: bool
) -> list[FastPath]:
    """Return the `paths` under which `model` computes what it does without them."""
    if not paths:
        return []
    with create_probe_batch() as batch, set_eval_mode(model):
        try:
            is_equivalent = _Comparison(model, batch, training=training).is_equivalent
        except Exception as error:  # Custom code may reject the probe and accept real data.
            if isinstance(error, InputError) and not find_override(model, "forward", "answer"):
                raise
            log_info(f"Disabled all fast paths: a probe batch raised {summarize_error(error)}.")
            return []
        if is_equivalent(paths):
            return list(paths)
        if not is_equivalent([]):
            log_info("Disabled all fast paths: the model's output is not reproducible from a seed.")
            return []
        accepted: list[FastPath] = []
        for path in paths:
            if is_equivalent([*accepted, path]):
                accepted.append(path)
            else:
                log_info(
                    f"Disabled the fast path {path}: its result differs from the plain code's."
                )
        return accepted


class _Comparison:
    def __init__(self, model: "FusionModel", batch: Batch, *, training: bool) -> None:
        self.model, self.batch, self.training = model, batch, training
        model.fast_paths.select(model, [])
        samples, rng_state = _run_with_isolated_rng(self._sample_inputs)
        self.inputs = move_to_model_device(samples[0], model)
        rng_states = [rng_state]
        with model.vision.register_forward_hook(lambda *_: rng_states.append(_peek_rng())):
            self.expected = self._compute_outputs(self.inputs)
        # A cache would store one sample of a random augmentation. It shows as inputs that vary, or
        # as random numbers drawn before the vision encoder returns.
        pixels = [inputs.pixels for inputs in samples]
        self.is_augmented = {
            "vision": _is_varying([*rng_states, _peek_rng()]) or _is_varying(pixels),
            "text": _is_varying([inputs.questions.values for inputs in samples]),
        }

    def is_equivalent(self, paths: Sequence[FastPath]) -> bool:
        model, inputs = self.model, self.inputs
        model.fast_paths.select(model, paths)
        with suppress(Exception):  # For example, edited code may treat cached features as pixels.
            if roles := list_cacheable_roles(model):
                if any(map(self.is_augmented.get, roles)):
                    return False
                collate = partial(collate_with_features, model, self.batch, PROBE_ANSWERS)
                inputs, _ = _run_with_isolated_rng(collate)
            outputs = self._compute_outputs(inputs)
            return all(is_close(*pair) for pair in zip(outputs, self.expected, strict=True))
        return False

    def _sample_inputs(self) -> list[Inputs]:
        collate = self.model.preprocessor.collate
        return [collate(self.batch, PROBE_ANSWERS) for _ in range(_COLLATION_COUNT)]

    def _compute_outputs(self, inputs: Inputs) -> list[Tensor]:
        outputs: list[Tensor] = []
        for compute in (_run_inference, _run_training_step) if self.training else (_run_inference,):
            with _preserve_module_state(self.model):
                tensors, rng_state = _run_with_isolated_rng(partial(compute, self.model, inputs))
            outputs += [*tensors, rng_state]
        return outputs


@torch.no_grad()
def _run_inference(model: "FusionModel", inputs: Inputs) -> list[Tensor]:
    prefix, config = model.prefix_of(inputs), model.search_config
    config = config._replace(max_new_tokens=min(config.max_new_tokens, _GENERATED_TOKEN_COUNT))
    scores = [prefix.answer_scores.scores] if prefix.answer_scores else []
    # Token ids are not compared: they differ in their padding, and in how exact ties are broken.
    return [prefix.own.unpadded(), *scores, model.search(prefix, config).log_probabilities]


@torch.enable_grad()
def _run_training_step(model: "FusionModel", inputs: Inputs) -> list[Tensor]:
    # Only the top-level flag, which activates `if self.training` in the model's own methods.
    model.training = True
    output = model(inputs)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(output.loss, weights, allow_unused=True) if weights else []
    norms = [0.0 if gradient is None else gradient.norm().item() for gradient in gradients]
    return [output.loss.detach(), output.logits.detach(), torch.tensor(norms)]


@contextmanager
def _preserve_module_state(model: nn.Module) -> Iterator[None]:
    """Undo changes to attributes and buffers, such as a step counter in a custom `fuse`."""
    states = {module: dict(vars(module)) for module in model.modules()}
    for module in states:
        module._buffers = copy.deepcopy(module._buffers)
    try:
        yield
    finally:
        for module, state in states.items():
            vars(module).update(state)


def _run_with_isolated_rng[Result](function: Callable[[], Result]) -> tuple[Result, Tensor]:
    """Return the result and the next number of each global generator, then restore their states."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            result = function()
            return result, torch.tensor([torch.rand(()).item(), random.random(), np.random.rand()])
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _peek_rng() -> Tensor:
    return _run_with_isolated_rng(list)[1]


def _is_varying(tensors: Sequence[Tensor]) -> bool:
    return not all(torch.equal(tensor, tensors[0]) for tensor in tensors)
