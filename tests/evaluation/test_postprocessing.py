"""Neither post-processing nor escaping changes the score of a correct answer."""

import csv
import random

import pytest
from PIL import Image
from transformers import BertTokenizer

import fusevqa
from benchmarks.workload import Question, write_split
from fusevqa.data.datasets.registry import BENCHMARKS
from fusevqa.data.io.readers import read_table
from fusevqa.data.options import DataLocation
from fusevqa.escaping import escape_csv_cell
from fusevqa.models.ranking.ranker import AnswerRanker
from tests.samples import run_eval_command, to_image_bytes, write_csv

WORDS = ["a", "the", "one", "two", "Red", "and", "t-shirt", "12:55", "no.", '"stop"', "what?"]


@pytest.mark.parametrize("reference_count", [1, 10])
def test_model_that_returns_references_scores_100(tmp_path, reference_count):
    answers = {"What is odd?": "a red spot", "How many?": "one", "Who?": "the beatles"}
    questions = [Question(text, [answer] * reference_count) for text, answer in answers.items()]
    write_split(tmp_path, "val", [(to_image_bytes(Image.new("RGB", (8, 8))), questions)])
    systems = {"echo": lambda _, question: answers[question]}
    results = fusevqa.evaluate(systems, data={"root": tmp_path}, out=tmp_path / "out")
    assert results.systems[0].accuracy == 100
    rescored = run_eval_command(
        tmp_path, tmp_path / "rescored", tmp_path / "out/predictions/echo.json"
    )
    assert rescored["systems"][0]["accuracy"] == 100


@pytest.mark.parametrize("name", BENCHMARKS)
def test_postprocessing_never_lowers_score_of_verbatim_reference(name):
    benchmark, generator = BENCHMARKS[name](DataLocation()), random.Random(0)
    benchmark.stems = {}  # OK-VQA normally loads its stems with the annotations.
    for _ in range(200):
        answer = " ".join(generator.choices(WORDS, k=generator.randint(1, 3)))
        references = [answer] * generator.choice([1, 10])
        processed = benchmark.postprocess_answer(answer, references)
        assert benchmark.score(processed, references) >= benchmark.score(answer, references)


@pytest.mark.parametrize(
    "text",
    [
        *("12:55", "t-shirt", "1.5", "1,000", "$5", "50%", "men's", "a/c", "u.s.a", "-5"),
        *("red, white", "black & white", "st. louis", "1, 2, 3"),
    ],
)
def test_wordpiece_decoding_restores_punctuation(text):
    characters = sorted(set(text) - {" "})
    tokens = ["[UNK]", "[CLS]", "[SEP]", *characters, *(f"##{char}" for char in characters)]
    tokenizer = BertTokenizer({token: index for index, token in enumerate(tokens)})
    token_ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    assert (
        AnswerRanker(tokenizer, ["{}"]).decode_answer(token_ids, [tokenizer.sep_token_id]) == text
    )


def test_predict_output_reused_as_data_scores_100(tmp_path):
    write_csv(tmp_path, [["@home.png", "=Charge?"]], "unanswered.csv", "photo,question")

    def answer_question(image, question):
        return "+ve" if question == "=Charge?" else "?"

    output_path = fusevqa.predict(
        answer_question, tmp_path / "unanswered.csv", out=tmp_path / "val.csv"
    )
    assert "'@home.png,'=Charge?,'+ve" in output_path.read_text()
    data = {"name": "custom", "root": tmp_path}
    results = fusevqa.evaluate(answer_question, data=data, out=tmp_path / "out")
    assert results.systems[0].accuracy == 100


def test_formula_escaping_round_trips(tmp_path):
    generator = random.Random(0)
    texts = ["".join(generator.choices("'=+-@5a", k=generator.randint(1, 4))) for _ in range(500)]
    texts = [text for text in texts if not text.endswith("'")]
    with (path := tmp_path / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["id", "answer"], *([1, escape_csv_cell(text)] for text in texts)]
        )
    assert [cells["answer"] for _, cells in read_table(path, lambda keys: "id" in keys)] == texts
    path.write_text("id,answer\n1,'+ve'\n")
    assert read_table(path, lambda keys: "id" in keys)[0][1]["answer"] == "'+ve'"
