import numpy as np
import pytest
import torch
from torch.nn import functional

from fusevqa.data.batches import ImageQuestion
from fusevqa.errors import InputError
from fusevqa.models.caption_then_answer.examples import EmbeddingTable, find_nearest_neighbors
from tests.samples import make_split_batches, read_dataset_split, write_color_dataset
from tests.tiny_backbones import save_tiny_backbone
from tests.tiny_baseline import build_system


@pytest.mark.parametrize("seed", range(12))
def test_neighbor_search_matches_brute_force_for_any_chunk_size(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    candidate_count, query_count = rng.integers(1, 80), 9
    item_count = candidate_count + query_count
    monkeypatch.setattr(
        "fusevqa.models.caption_then_answer.examples._MAX_SCORES_PER_CHUNK", rng.integers(1, 400)
    )

    def build_table():
        # Components of magnitude 0.5 make the sums exact and produce many ties.
        vectors = torch.tensor(rng.choice([-0.5, 0.5], (7, 4)), dtype=torch.float32)
        return EmbeddingTable(vectors, torch.tensor(rng.integers(7, size=item_count)))

    tables = [build_table() for _ in range(1 + seed % 2)]
    group_ids = torch.tensor(rng.integers(3, size=item_count))
    device = torch.device("cpu")
    neighbors = list(find_nearest_neighbors(tables, group_ids, candidate_count, 16, device))
    assert len(neighbors) == query_count
    for query, actual in enumerate(neighbors, candidate_count):
        scores = {
            index: sum(vectors[rows[index]] @ vectors[rows[query]] for vectors, rows in tables)
            for index in range(candidate_count)
            if group_ids[index] != group_ids[query]
        }
        assert actual == sorted(scores, key=lambda index: -scores[index])[:16]


@pytest.mark.parametrize("family", ["clip", "siglip"])
@pytest.mark.parametrize("by", ["question", "question_and_photo"])
def test_examples_are_the_nearest_questions_about_other_images(
    baseline_config_path, color_dataset_root, tmp_path, family, by
):
    settings = (
        f"examples.shots=4,examples.by={by},examples.name={save_tiny_backbone(tmp_path, family)}"
    )
    retriever = build_system(f"{baseline_config_path},{settings}", color_dataset_root).retriever
    (batch,) = make_split_batches(
        read_dataset_split(color_dataset_root, "train").with_images(), 128
    )
    queries, model = batch.get_image_questions(), retriever.load()
    padding = {"padding": "max_length", "max_length": 48, "return_attention_mask": family == "clip"}
    tokenizer = retriever.question_preprocessor.tokenizer
    text_inputs = tokenizer(batch.questions, return_tensors="pt", **padding)
    image_inputs = retriever.image_preprocessor.processor([query.image.open() for query in queries])
    with torch.no_grad():
        output = model(**text_inputs, **image_inputs.convert_to_tensors("pt"))
    embeddings = [output.text_embeds] + ([] if by == "question" else [output.image_embeds])
    similarity = sum(vectors @ vectors.T for vectors in map(functional.normalize, embeddings))

    for row, (query, examples) in enumerate(zip(queries, retriever.retrieve(queries), strict=True)):
        candidates = [index for index, other in enumerate(queries) if other.image != query.image]
        indices = [queries.index(ImageQuestion(image, question)) for image, question, _ in examples]
        assert set(indices) <= set(candidates)
        expected = similarity[row, candidates].topk(4).values.flip(0)
        torch.testing.assert_close(similarity[row, indices], expected, atol=1e-4, rtol=0)


def test_copies_of_the_query_image_are_excluded(baseline_config_path, tmp_path):
    root = write_color_dataset(
        tmp_path, train_image_count=2
    )  # The images have one and two questions.
    first_image = read_dataset_split(root, "train").with_images().get_images()[0]
    queries = [ImageQuestion(first_image._replace(member="copy.jpg"), "What color is it?")]
    spec = f"{baseline_config_path},examples.by=question"
    (examples,) = build_system(f"{spec},examples.shots=2", root).retriever.retrieve(queries)
    assert [example[1:] for example in examples] == [("Red?", "no"), ("What color is it?", "green")]
    with pytest.raises(InputError, match="only 2 questions about other images"):
        build_system(f"{spec},examples.shots=3", root).retriever.retrieve(queries)
