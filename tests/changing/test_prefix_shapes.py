"""A new fusion may return any prefix that the decoder can take, and no other."""

import pytest

from fusevqa import FusionModel, InputError
from tests.changing.runs import compute_logits
from tests.models.execution.equivalence import assert_fast_paths_match
from tests.samples import CPU_HARDWARE, build_tiny_model


def build_reshaping_model(change):
    model = build_tiny_model()
    model.options.fusion.class_path = "tests.changing.changed.Shaped"
    model.options.fusion.init_args = {"change": change}
    return FusionModel.from_backbones(model.options).eval()


@pytest.mark.parametrize("change", ["more tokens", "ragged", "shared"])
def test_fusion_may_return_any_number_of_tokens(batch, change):
    assert_fast_paths_match(build_reshaping_model(change), batch, CPU_HARDWARE)


@pytest.mark.parametrize("change", ["flat", "per image", "narrow", "empty", "too long", "pair"])
def test_invalid_prefix_shape_is_rejected(batch, change):
    with pytest.raises(InputError, match="The fusion returned"):
        compute_logits(build_reshaping_model(change), batch)
