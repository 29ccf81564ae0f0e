"""Trains the answer classifier as an ensemble that merges into one FC+ReLU layer.

The answer scores are linear in the hidden units. Concatenating the members' hidden units therefore
averages their scores, which is more accurate than training the wide layer as a whole.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusevqa.console import log_info
from fusevqa.models.execution.fast_paths import find_override
from fusevqa.models.fusion.fusions import BUILTIN_FUSIONS
from fusevqa.models.fusion.fusions.classifier import ScoringFusion
from fusevqa.models.fusion.model import FusionModel
from fusevqa.models.fusion.preprocessing import Inputs


class ClassifierEnsemble:
    """With one member, `members[0]` holds the model's own layers. Otherwise members are copies."""

    def __init__(self, model: FusionModel, member_count: int) -> None:
        self.model, classifier = model, model.answer_classifier
        is_builtin = classifier is model.fusion and type(classifier) in BUILTIN_FUSIONS
        if member_count > 1 and (not is_builtin or find_override(model, "fuse")):
            log_info("Training the classifier as one member, since this fusion cannot be split.")
            member_count = 1
        self.members: Sequence[Any] = [classifier]
        if member_count > 1:
            self.members = split_fusion(model.scoring_fusion, member_count)
        elif model.prefix_classifier:  # It depends on the fusion, and on any layers added to it.
            children = model.named_children()
            layers = [layer for name, layer in children if name not in model.options.roles]
            parameters = nn.ParameterList(model.parameters(recurse=False))
            self.members = [nn.ModuleList([*layers, parameters])]

    def compute_loss(self, member: nn.Module, inputs: Inputs) -> Tensor:
        """Skips the decoder, which accounts for nearly all the computation of a training step."""
        model = self.model
        with torch.set_grad_enabled(model.prefix_classifier is not None):
            images, questions = model.encode(inputs)
        fusion = model.fusion
        try:  # Through `fuse`, so that an edit or an override of it applies to every member.
            if len(self.members) > 1:
                model.fusion = member
            prefix = model.fuse(images, questions, inputs.photo_of_question)
        finally:
            model.fusion = fusion
        prefix = model.add_answer_scores(prefix)
        assert prefix.answer_scores
        assert inputs.answers
        return prefix.answer_scores.compute_loss(inputs.answers)

    def merge(self) -> None:
        if len(self.members) > 1:
            merge_fusions(self.members, self.model.scoring_fusion)


def freeze_classifier(model: FusionModel) -> None:
    """Freeze a fusion's own trained classifier, which would lose accuracy under the decoder's loss.

    A prefix classifier stays trainable, since it depends on the whole fusion.
    """
    if model.prefix_classifier:
        return
    fusion = model.scoring_fusion
    for layer in filter(None, fusion.get_classifier_layers()):
        layer.requires_grad_(False)
    fusion.scorer.list_gate.requires_grad_()


def split_fusion(fusion: ScoringFusion, count: int) -> list[ScoringFusion]:
    """Return `count` copies of `fusion`, each with a disjoint slice of the hidden units."""
    members = [copy.deepcopy(fusion) for _ in range(count)]
    for index, member in enumerate(members):
        fc = member.fused.fc
        fc.weight = _slice_parameter(fc.weight, 0, index, count)
        fc.bias = _slice_parameter(fc.bias, 0, index, count)
        for layer in member.get_hidden_consumers():
            layer.weight = _slice_parameter(count * layer.weight, 1, index, count)
    return members


@torch.no_grad()
def merge_fusions(members: Sequence[ScoringFusion], fusion: ScoringFusion) -> None:
    """Invert `split_fusion`. Weights that were not sliced, such as layer norms, are averaged."""
    member_parameters = (member.parameters() for member in members)
    for weight, *slices in zip(fusion.parameters(), *member_parameters, strict=True):
        if weight.shape == slices[0].shape:
            weight.copy_(torch.stack(slices).mean(dim=0))
        elif len(weight) != len(slices[0]):
            weight.copy_(torch.cat(slices))
        else:
            weight.copy_(torch.cat(slices, dim=1) / len(members))


def _slice_parameter(weight: Tensor, dim: int, index: int, count: int) -> nn.Parameter:
    values = weight.detach().tensor_split(count, dim)[index]
    return nn.Parameter(values.clone(memory_format=torch.contiguous_format), weight.requires_grad)
