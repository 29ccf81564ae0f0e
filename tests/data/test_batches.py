import numpy as np
import pytest

from fusevqa.data.batches import BatchPlan
from fusevqa.data.datasets.registry import read_split
from fusevqa.data.options import DataLocation
from tests.samples import make_split_batches, read_dataset_split


@pytest.mark.parametrize("seed", range(30))
def test_epoch_covers_each_question_once_and_keeps_images_together(seed):
    rng = np.random.default_rng(seed)
    counts = rng.geometric(0.2, rng.integers(1, 200))
    counts[rng.integers(len(counts))] = rng.choice([3, 300])
    batch_size = int(rng.choice([1, 7, 32, 128]))
    image_indices = np.repeat(np.arange(len(counts)), counts)
    plan = BatchPlan(counts, batch_size, seed)
    for epoch in range(3):
        batches = plan.get_epoch_batches(epoch)
        assert len(batches) == len(plan)
        assert all(0 < len(rows) <= batch_size for rows in batches)
        assert np.array_equal(np.sort(np.concatenate(batches)), np.arange(counts.sum()))
        batches_per_image = np.bincount(
            np.concatenate([np.unique(image_indices[rows]) for rows in batches])
        )
        assert np.array_equal(batches_per_image, np.ceil(counts / batch_size))


def test_batches_are_determined_by_seed_and_epoch():
    counts = np.random.default_rng(0).integers(3, 9, 300)

    def get_batches(seed, epoch):
        plan = BatchPlan(counts, 32, seed)
        return [tuple(sorted(rows)) for rows in plan.get_epoch_batches(epoch)]

    assert get_batches(0, 1) == get_batches(0, 1)
    assert not set(get_batches(0, 0)) & set(get_batches(0, 1))
    assert not set(get_batches(0, 0)) & set(get_batches(1, 0))


@pytest.mark.parametrize("batch_size", [1, 3, 100])
def test_batches_pair_questions_with_their_images_in_order(color_dataset_root, batch_size):
    split = read_dataset_split(color_dataset_root).with_images()
    pairs = [
        (str(int(batch.photos[index].member[-16:-4])), question)
        for batch in make_split_batches(split, batch_size)
        for index, question in zip(batch.photo_of_question, batch.questions, strict=True)
    ]
    expected = zip(split.get_column("photo_id"), split.get_column("question"), strict=True)
    assert pairs == list(expected)


def test_samples_are_seeded_nested_and_grouped_by_image():
    split = read_split(DataLocation(name="easy_vqa"), "val")

    def sample_ids(limit, seed=0):
        return set(split.sample(limit, seed).get_column("question_id"))

    assert (len(split), len(sample_ids(101)), len(sample_ids(10**6))) == (9673, 101, 9673)
    assert sample_ids(101) == sample_ids(101) != sample_ids(101, seed=1)
    assert sample_ids(101) < sample_ids(500)
    sample = split.sample(500, 0)
    full_counts = dict(zip(split.list_unique("photo_id"), split.questions_per_image, strict=True))
    sample_counts = zip(sample.list_unique("photo_id"), sample.questions_per_image, strict=True)
    assert sum(count < full_counts[image_id] for image_id, count in sample_counts) <= 1
