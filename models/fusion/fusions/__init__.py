"""The fusions, which map the encoders' outputs through FC+ReLU to the decoder's prefix."""

from torch import nn

from fusevqa.configuration import import_subclass, instantiate
from fusevqa.errors import InputError
from fusevqa.models.fusion.config import FusionOptions
from fusevqa.models.fusion.fusions.base import Fusion, Widths
from fusevqa.models.fusion.fusions.grounded import GroundedFusion
from fusevqa.models.fusion.fusions.standard import (
    AttentionFusion,
    CrossAttentionFusion,
    PooledFusion,
    TeacherAlignedFusion,
    TokenFusion,
)

FUSIONS: dict[str, type[Fusion]] = {
    "pooled": PooledFusion,
    "attention": AttentionFusion,
    "tokens": TokenFusion,
    "cross_attention": CrossAttentionFusion,
    "grounded": GroundedFusion,
}
"""By `model.fusion.kind`. To add a fusion, list it here and in `config.FusionKind`."""
BUILTIN_FUSIONS = (*FUSIONS.values(), TeacherAlignedFusion)


def get_builtin_class(options: FusionOptions) -> type[Fusion]:
    if options.kind == "pooled" and options.teacher and not options.class_path:
        return TeacherAlignedFusion
    return FUSIONS[options.kind]


def build_fusion(options: FusionOptions, widths: Widths) -> nn.Module:
    if not options.class_path:
        return get_builtin_class(options)(options, widths)
    flag = "--model.fusion"
    fusion_class = import_subclass(options.class_path, nn.Module, flag)
    is_grounded = issubclass(fusion_class, GroundedFusion)
    if is_grounded != options.requires_text_tower:
        raise InputError(
            f"{options.class_path} is {'' if is_grounded else 'not '}a subclass of GroundedFusion, "
            f"and --model.fusion.kind is {options.kind}. Make both grounded, or neither."
        )
    fusion: nn.Module = instantiate(fusion_class, flag, options, widths, **options.init_args)
    return fusion
