import pytest
import torch

from fusevqa.models.caption_then_answer.describers import extract_summary
from tests.samples import read_dataset_split
from tests.tiny_baseline import build_system


def detect_reference_tags(tagger, image, threshold):
    padding = {"padding": "max_length", "truncation": True, "max_length": 16}
    inputs = tagger.processor(text=tagger.labels, images=image.open(), **padding)
    with torch.no_grad():
        output = tagger.load()(**inputs.convert_to_tensors("pt"))
    (detections,) = tagger.processor.post_process_grounded_object_detection(output, threshold)
    indices = detections["labels"][detections["scores"].argsort(descending=True, stable=True)]
    return list(dict.fromkeys(tagger.labels[index] for index in indices))


@pytest.mark.parametrize("threshold", [0, 0.4, 0.9])
def test_tags_match_deduplicated_transformers_detections(
    baseline_config_path, color_dataset_root, threshold
):
    tagger = build_system(
        f"{baseline_config_path},strategy=greedy_tags,tagger.threshold={threshold}"
    ).tagger
    images = read_dataset_split(color_dataset_root).with_images().get_images()[:3]
    expected = [detect_reference_tags(tagger, image, threshold) for image in images]
    assert any(expected) or threshold
    assert [tagger.detect_tags(images)[image] for image in images] == expected


def test_labels_are_embedded_once(baseline_config_path, color_dataset_root, monkeypatch):
    tagger = build_system(f"{baseline_config_path},strategy=greedy_tags").tagger
    model, embeddings = tagger.load(), []
    model.owlvit.text_projection.register_forward_hook(
        lambda module, inputs, output: embeddings.extend(output)
    )
    monkeypatch.setattr(tagger, "load", lambda: model)
    tagger.detect_tags(read_dataset_split(color_dataset_root).with_images().get_images())
    assert len(embeddings) == len(tagger.labels)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("answer: A dog.", "A dog."),
        ("Sure! Here it is.\n\nAnswer:\nA dog\nruns.", "A dog runs."),
        ("A dog.", "A dog."),
        ("A dog. ANSWER:", "A dog."),
        ("answer: A dog. answer: A cat.", "A dog. A cat."),
    ],
)
def test_extract_summary_removes_the_marker(text, expected):
    assert extract_summary(text, "answer:") == expected
