import pytest
import torch
from torch.nn import functional

from fusevqa.errors import InputError
from fusevqa.models.fusion.config import FusionOptions
from fusevqa.models.fusion.fusions.base import Widths
from fusevqa.models.fusion.fusions.standard import PooledFusion
from tests.samples import build_tiny_model
from tests.tiny_backbones import save_tiny_backbone


def test_standardize_removes_the_common_component():
    fusion = build_tiny_model(match=True).fusion
    width = fusion.photo_norm.normalized_shape[0]
    images, questions = 3 * torch.randn(2, 1, width) + torch.randn(2, 500, width)
    fusion.standardize(images, questions)
    for normalized in (fusion.photo_norm(images), fusion.question_norm(questions)):
        assert normalized.mean(dim=0).abs().max() < 1e-4
        assert 0.8 < normalized.std(dim=0).min() <= normalized.std(dim=0).max() < 1.01
    normalized = fusion.photo_norm(images), fusion.question_norm(questions)
    is_above = fusion.match(functional.cosine_similarity(*normalized)) > 0
    fractions = is_above.float().mean(dim=0)
    assert fractions[0] > 0.97 > 0.6 > fractions[32] > 0.4 > 0.03 > fractions[-1]


def test_match_generalizes_to_unseen_pairs():
    def measure_accuracy(match):
        fusion = build_tiny_model(match=match).fusion
        width = fusion.photo_norm.normalized_shape[0]
        images, noise = torch.randn(2, 600, width)
        is_pair = torch.arange(600) % 2
        questions = noise + is_pair[:, None] * images
        fusion.standardize(images[:100], questions[:100])
        optimizer = torch.optim.Adam(fusion.parameters(), 1e-3)
        for _ in range(40):
            logits = fusion.fuse(images, questions, torch.arange(600))[:, 0, :2]
            optimizer.zero_grad()
            functional.cross_entropy(logits[:100], is_pair[:100]).backward()
            optimizer.step()
        return (logits.argmax(dim=1) == is_pair)[100:].float().mean()

    assert measure_accuracy(match=True) > 0.9 > 0.75 > measure_accuracy(match=False)


def test_product_generalizes_better_than_concatenation():
    """Each noisy image has one of 8 colors. A question asks if a color is present, or absent."""

    def measure_accuracy(product):
        torch.manual_seed(0)
        options = FusionOptions(product=product, hidden_size=64, prefix_tokens=1, dropout=0)
        fusion = PooledFusion(options, Widths(64, 0, 32, 0, 2))
        color, other_color = torch.randint(8, (2, 1200))
        queried_color, is_negated = (
            color.where(torch.rand(1200) < 0.5, other_color),
            torch.randint(2, (1200,)),
        )
        images = torch.randn(8, 64)[color] + torch.randn(1200, 64)
        questions = torch.randn(8, 32)[queried_color] + torch.randn(2, 32)[is_negated]
        labels = (color == queried_color).long() ^ is_negated
        optimizer = torch.optim.Adam(fusion.parameters(), 5e-3)
        for _ in range(200):
            optimizer.zero_grad()
            logits = fusion.fuse(images, questions, torch.arange(1200))[:, 0]
            functional.cross_entropy(logits[400:], labels[400:]).backward()
            optimizer.step()
        return (logits.argmax(dim=1) == labels)[:400].float().mean()

    assert measure_accuracy(product=32) > measure_accuracy(product=0) + 0.05


def test_match_rejects_embeddings_of_different_sizes(tmp_path):
    with pytest.raises(InputError, match=r"--model\.fusion\.match false"):
        build_tiny_model(match=True, text=save_tiny_backbone(tmp_path, "clip"))
