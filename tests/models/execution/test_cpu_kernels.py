import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoModelForSeq2SeqLM

from fusevqa.models import hub
from fusevqa.models.execution import cpu_kernels
from fusevqa.models.stage import ImagePrompts
from fusevqa.models.vlm.model import SamplingConfig
from tests.samples import read_dataset_split
from tests.tiny_baseline import build_system


@pytest.fixture(params=[1, 2**21], autouse=True)
def _chunk_size(request, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_MAX_SCORES_PER_CHUNK", request.param)


def load_with_each_attention(auto_class, directory):
    names = ("sdpa", cpu_kernels.CPU_ATTENTION)
    return [
        hub.load_weights(auto_class, str(directory), attn_implementation=name) for name in names
    ]


@pytest.mark.parametrize("padded", [False, True])
@torch.no_grad()
def test_attention_preserves_t5_logits(baseline_config_path, padded):
    torch.manual_seed(0)
    tokens, mask = torch.randint(2, 200, (3, 9)), torch.ones(3, 9, dtype=torch.long)
    mask[1, 5:] = not padded
    expected, actual = (
        model(tokens, mask, decoder_input_ids=tokens[:, :4]).logits
        for model in load_with_each_attention(
            AutoModelForSeq2SeqLM, baseline_config_path.parent / "answerer"
        )
    )
    torch.testing.assert_close(actual, expected, atol=1e-3 * float(expected.std()), rtol=0)


@pytest.mark.usefixtures("disable_prefix_cache")
def test_attention_preserves_captions(baseline_config_path, color_dataset_root, monkeypatch):
    captioner = build_system(baseline_config_path).captioner
    requests = [
        ImagePrompts(image, ["A", "Bb?"])
        for image in read_dataset_split(color_dataset_root).with_images().get_images()
    ]
    captions = []
    for model in load_with_each_attention(AutoModelForImageTextToText, captioner.name):
        monkeypatch.setattr(captioner, "load", lambda model=model: model)
        captions.append(
            list(captioner.generate_texts(requests[:3], SamplingConfig(8, samples=3, top_k=50)))
        )
    assert captions[0] == captions[1]


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.9])
def test_dropout_is_independent_and_preserves_the_mean(probability):
    torch.manual_seed(0)
    ones = torch.ones(100_001, 7, requires_grad=True)
    output = cpu_kernels.Dropout(probability)(ones)
    is_zero = (output == 0).float()
    assert is_zero.mean(dim=0).tolist() == pytest.approx([probability] * 7, abs=0.006)
    assert (is_zero[:, 1:] * is_zero[:, :-1]).mean() == pytest.approx(probability**2, abs=0.004)
    assert output.unique().tolist() == pytest.approx([0, 1 / (1 - probability)], rel=1e-3)
    assert torch.equal(*torch.autograd.grad(output.sum(), ones), output)
    assert cpu_kernels.Dropout(probability).eval()(ones) is ones
