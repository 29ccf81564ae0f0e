import pytest

import fusevqa
from fusevqa.evaluation.system import Context, System
from fusevqa.models.controls import ShuffledImages
from tests.samples import (
    CPU_DEVICE_OPTIONS,
    FIRST_IMAGE_PATH,
    make_split_batches,
    read_dataset_split,
    read_predicted_answers,
    run_eval_command,
)


class ImageNameSystem(System):
    """Answers each question with its image's file name."""

    def __init__(self):
        self.description = {}

    def answer(self, batches):
        for batch in batches:
            yield [batch.photos[index].member for index in batch.photo_of_question]


def test_shuffling_pairs_every_question_with_a_wrong_image_at_any_batch_size(color_dataset_root):
    split = read_dataset_split(color_dataset_root).with_images()

    def get_image_names(system, batch_size):
        input_split = split.replace_images(system.get_input_images(split.get_images()))
        batches = make_split_batches(input_split, batch_size)
        return [name for names in system.answer(batches) for name in names]

    original_names = get_image_names(ImageNameSystem(), 100)
    for seed in range(10):
        system = ShuffledImages(Context(CPU_DEVICE_OPTIONS, None, seed), ImageNameSystem())
        shuffled_names = get_image_names(system, 100)
        assert shuffled_names == get_image_names(system, 1)
        assert set(shuffled_names) == set(original_names)
        pairs = zip(original_names, shuffled_names, strict=True)
        assert all(original != shuffled for original, shuffled in pairs)


@pytest.mark.parametrize(("name", "tolerance"), [("prior", 1e-9), ("question_only", 0.1)])
def test_confidence_is_the_training_frequency_of_the_answer(color_dataset_root, name, tolerance):
    system, image = (
        fusevqa.load(name, data={"root": color_dataset_root}),
        color_dataset_root / FIRST_IMAGE_PATH,
    )
    answers = system.ask(image, "What color is it?", top_k=3)
    expected = dict.fromkeys(["red", "green", "blue"], 1 / 3)
    confidences = {answer: answer.confidence for answer in answers}
    assert confidences == pytest.approx(expected, abs=tolerance)
    answers = system.ask(image, "What color is it?", top_k=2, choices=["pink", "Blue"])
    assert [(answer, answer.confidence) for answer in answers] == [("Blue", 1), ("pink", 0)]


def test_prior_predicts_the_most_frequent_answer_per_question_type(color_dataset_root, tmp_path):
    run_eval_command(color_dataset_root, tmp_path, "prior")
    answers = read_predicted_answers(tmp_path / "predictions/prior.json")
    assert (answers[4001], answers[4002]) == ("no", "1")


def test_prior_gives_zero_confidence_to_unknown_choices(color_dataset_root):
    prior = fusevqa.load("prior", data={"root": color_dataset_root})
    answers = prior.ask(
        color_dataset_root / FIRST_IMAGE_PATH, "Stove?", choices=["gas", "electric"], top_k=2
    )
    assert [answer.confidence for answer in answers] == [0, 0]


def test_question_only_learns_from_the_text_and_ignores_the_image(color_dataset_root, tmp_path):
    run_eval_command(color_dataset_root, tmp_path, "question_only", "shuffled:question_only")
    answers = read_predicted_answers(tmp_path / "predictions/question_only.json")
    assert (answers[4001], answers[4002]) == ("no", "1")
    assert answers[4000] in ("red", "green", "blue")
    assert answers == read_predicted_answers(tmp_path / "predictions/question_only-shuffled.json")
