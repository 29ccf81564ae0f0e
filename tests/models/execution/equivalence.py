"""Compares a model's results with and without its fast paths."""

from dataclasses import replace

import torch

from fusevqa.models.execution.fast_paths import list_supported_paths
from tests.samples import CPU_HARDWARE

BF16_HARDWARE = replace(CPU_HARDWARE, precision="bf16-mixed")


def enable_all_fast_paths(model, hardware=CPU_HARDWARE):
    """Fail if verification disables a path, since a test would then compare plain with plain."""
    model.enable_fast_paths(hardware, training=True)
    assert model.fast_paths.enabled == list_supported_paths(hardware)
    return model


def compute_output_and_gradients(model, batch, collate=None):
    output = model((collate or model.preprocessor.collate)(batch, batch.question_types))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return output, torch.autograd.grad(output.loss, weights)


def assert_fast_paths_match(model, batch, hardware):
    inputs = model.preprocessor.collate(batch)
    expected_output, expected_gradients = compute_output_and_gradients(model, batch)
    expected_answers = model.answer(inputs)
    enable_all_fast_paths(model, hardware)
    output, gradients = compute_output_and_gradients(model, batch)
    assert model.answer(inputs) == expected_answers
    assert not model.fast_paths.logged_reasons
    model.disable_fast_paths()
    torch.testing.assert_close(output, expected_output, rtol=1e-4, atol=1e-3)
    tolerance = 1e-4 * max(map(torch.max, expected_gradients)).item()
    torch.testing.assert_close(gradients, expected_gradients, atol=tolerance, rtol=0)
