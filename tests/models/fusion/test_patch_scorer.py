from types import SimpleNamespace

import torch
from torch.nn import functional

from fusevqa.models.fusion.fusions.grounded import PatchScorer

SIDE, CLASS_COUNT = 14, 6


def generate_scenes(count):
    """Each question names one patch, and asks for the object on its left or on its right."""
    classes = torch.randint(CLASS_COUNT, (count, SIDE, SIDE))
    maps, rows = torch.zeros(count, SIDE, SIDE), torch.arange(count)
    y, x = torch.randint(4, 10, (2, count))
    maps[rows, y, x] = 1
    patches = 0.1 * torch.randn(count, SIDE, SIDE, CLASS_COUNT)
    for offset in (-3, 3):
        patches[rows, y, x + offset, classes[rows, y, x + offset]] = 4
    is_right = torch.randint(2, (count,))
    grounding = SimpleNamespace(maps=maps.flatten(1), patches=patches.flatten(1, 2))
    inputs = functional.one_hot(is_right, 2).float(), grounding, rows, torch.eye(CLASS_COUNT)
    return inputs, classes[rows, y, x + 6 * is_right - 3]


def test_patch_scorer_learns_spatial_offsets():
    torch.manual_seed(0)
    scorer, (inputs, answers) = PatchScorer(2, CLASS_COUNT), generate_scenes(300)

    def measure_accuracy():
        return (scorer(*inputs).argmax(dim=1) == answers).float().mean()

    assert measure_accuracy() < 0.7
    optimizer = torch.optim.Adam(scorer.parameters(), lr=0.05)
    for _ in range(30):
        train_inputs, labels = generate_scenes(32)
        optimizer.zero_grad()
        functional.cross_entropy(scorer(*train_inputs), labels).backward()
        optimizer.step()
    assert measure_accuracy() > 0.95


def test_large_similarities_give_finite_scores():
    scorer, (inputs, _) = PatchScorer(2, CLASS_COUNT), generate_scenes(4)
    scorer.cosine_scale.fill_(1000)
    assert scorer(*inputs).isfinite().all()
