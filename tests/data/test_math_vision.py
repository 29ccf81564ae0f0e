import gzip
import json
import math
import random

import pyarrow as pa
import pytest
from PIL import Image
from pyarrow.parquet import write_table

from fusevqa.data.datasets.registry import read_split
from fusevqa.data.metrics.math_vision import (
    clean_response,
    compute_math_accuracy,
    evaluate_expression,
)
from fusevqa.data.options import DataLocation
from tests.samples import make_zip_bytes, read_predicted_answers, run_eval_command, to_image_bytes

PROBLEMS = [
    {"id": "1", "question": "Which?\n<image1>", "options": ["7", "9"], "answer": "A"},
    {"id": "2", "question": "<image1> minus <image2>?", "options": [], "answer": "-3"},
]


@pytest.mark.parametrize(
    ("response", "references", "expected"),
    [
        (r"First \boxed{1}, then \boxed{\frac{1}{2}}. The answer is 3 or so.", ["0.5"], 1),
        ("It is $\\boxed{45^{\\circ}}$.\n\nSo the answer is (B).", ["B", r"$45^{\circ}$"], 1),
        ("B\nIt is \\boxed{44}, nearly", ["B", "45"], 1),
        (r"It is \boxed{45}, so I pick A.", ["B", "45"], 0),
        (r"Half is \boxed{3}, so the whole is 6.", ["6"], 1),
        ("So the final answer is -3. Or is it 4?", ["-3"], 1),
        ("The answer should be 3.", ["-3"], 0),
        ("The area is 12 cm^2.", ["12"], 1),
        (r"\boxed{x = 1,000 \text{ m}}", ["1000"], 1),
        ("1/2", [r"$\dfrac12$"], 1),
        ("4.14", [r"1+\pi"], 1),
        ("4.15", [r"1+\pi"], 0),
        (r"\frac{1}{55}", [r"$\frac{1}{60}$"], 0),
        (r"2\sqrt3 - 2", [r"$\boxed{2(\sqrt{3}-1)}$"], 1),
        ("1:1", ["1"], 0),
        (r"\leftarrow", ["A", r"$\rightarrow$"], 0),
        ("1 1/2", ["1.5"], 1),
        ("3 6", ["36"], 0),
        (r"\boxed{12 \text{ tiles}}", ["12"], 1),
        ("E", ["D", "E"], 0),
        ("", ["0"], 0),
        ("(b)", ["B", "17"], 1),
        ("B\nBecause it is 16.", ["B", "17"], 1),
        ("It must be (B).", ["B", "17"], 1),
        ("17", ["B", "$17$"], 1),
        ("12 cm", ["B", "12 cm"], 1),
        ("A and B", ["B", "A and C"], 0),
        ("A square is shown", ["A", "4"], 0),
        ("5-4-3-2-1", ["E", "5-2-3-1-4"], 0),
        ("X=1, Y=0", ["A", "$X=0, Y=0$"], 0),
    ],
)
def test_strict_and_lenient_scores_agree(response, references, expected):
    assert compute_math_accuracy(response, references) == expected
    assert compute_math_accuracy(response, references, lenient=True) == expected


@pytest.mark.parametrize(
    "response", ["(b) 8 kg", r"\boxed{\textbf{(B) }8}", r"\boxed{8 \mathrm{~kg}}", "8"]
)
def test_only_lenient_score_accepts_option_text_and_units(response):
    references = ["B", r"$8 \mathrm{~kg}$"]
    assert compute_math_accuracy(response, references) == 0
    assert compute_math_accuracy(response, references, lenient=True) == 1


@pytest.mark.parametrize(
    "template",
    [
        "**Final Answer:**\n\\[\n{}\n\\]",
        "<think>The answer is 4. No.</think><answer>{}</answer>",
        "<think>Count them.</think>\n{}\n",
        "Count them.\nFinal answer: {}\nDone",
        "Count them.\n**Answer:** {}\nDone",
        "Count them.\n### Final Answer\n{}\nDone",
    ],
)
def test_lenient_score_extracts_answer_after_reasoning(template):
    for answer, references in (("6", ["6"]), ("B", ["B", "6"]), ("(B) 6", ["B", "6"])):
        assert compute_math_accuracy(template.format(answer), references, lenient=True) == 1
        assert compute_math_accuracy(template.format(answer), ["A", "4"], lenient=True) == 0
    assert compute_math_accuracy(template.format(6), ["6"]) == 0


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-2^2", -4),
        ("2^3^2", 512),
        ("1-2-3", -4),
        ("8/2/2", 2),
        (r"7\frac{1}{2}", 7.5),
        (r"\sqrt[3]{8}\pi", 2 * math.pi),
        (r"\frac{360}7", 360 / 7),
    ],
)
def test_evaluate_expression(text, expected):
    assert evaluate_expression(text) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("Answer: (D) all", "D"),
        ("b. 12 cm", "B"),
        ("-3\nSince it falls.", "-3"),
        ("A", "A"),
        (" 1/2 ", "1/2"),
        ("(A) is too small, so the answer is C", "(A) is too small, so the answer is C"),
        ("(A) 1\n(B) 2", "(A) 1\n(B) 2"),
    ],
)
def test_clean_response(raw, expected):
    assert clean_response(raw) == expected


def test_malformed_responses_are_not_executed_and_terminate(tmp_path):
    marker_path = tmp_path / "executed"
    responses = [f"open({str(marker_path)!r}, 'w')", "9^{9^{9^{9^9}}}", "9**9**9", "1/0"]
    responses += [r"\sqrt{-1}"]
    responses += [token * 100_000 for token in ("(", "{", "9", " ", "is ", r"\boxed{", r"\text{")]
    tokens = [*"(){}[]^*/-+.=,019 A", r"\frac", r"\sqrt", r"\pi", "²", "٣", "is ", "(A) "]
    rng = random.Random(0)
    responses += ["".join(rng.choices(tokens, k=rng.randint(1, 12))) for _ in range(3000)]
    for response in responses:
        for text in (response, rf"\boxed{{{response}}}"):
            assert compute_math_accuracy(text, ["E", "4.77"], lenient=True) == 0
    assert not marker_path.exists()


@pytest.mark.parametrize("layout", ["directory", "zip", "hub"])
def test_all_layouts_give_the_same_questions(tmp_path, layout):
    jpeg = to_image_bytes(Image.new("RGB", (9, 7)))
    rows = [
        problem | {"level": 2, "subject": "logic", "image": f"images/{problem['id']}.jpg"}
        for problem in PROBLEMS
    ]
    files = {"data/testmini.jsonl": "\n".join(map(json.dumps, rows)).encode()}
    files |= {row["image"]: jpeg for row in rows}
    if layout == "hub":
        table = pa.Table.from_pylist([row | {"decoded_image": {"bytes": jpeg}} for row in rows])
        write_table(table, tmp_path / "testmini-00000-of-00001-f8ff70fcb2f29b1d.parquet")
    elif layout == "zip":
        members = {f"MATH-V/{name}": content for name, content in files.items()}
        (tmp_path / "main.zip").write_bytes(make_zip_bytes(members))
    else:
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content)
    split = read_split(DataLocation(name="math_vision", root=str(tmp_path))).with_images()
    assert split.get_column("question") == [
        "Which?\nOptions:\n(A) 7\n(B) 9",
        "<image1> minus <image2>?",
    ]
    assert split.get_column("references") == [["A", "7"], ["-3"]]
    assert split.get_images()[1].open().size == (9, 7)
    predictions = [
        {"id": "1", "response": "A", "answer": "A"},
        {"id": 2, "response": "3", "answer": "-3"},
    ]
    (path := tmp_path / "responses.jsonl").write_text("\n".join(map(json.dumps, predictions)))
    results = run_eval_command(tmp_path, tmp_path / "out", path, "--data.name=math_vision")
    assert results["systems"][0]["by_answer_type"] == {"level 2": 50}
    assert results["systems"][0]["by_question_type"] == {"logic": 50}
    assert results["data"]["scored_by_exact_match"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "expected"), [("llava-v1.5-7b", 8.52), ("qwen-vl-max-cot", 12.63)]
)
def test_published_responses_reproduce_published_accuracy(
    real_data_root, tmp_path, model, expected
):
    data_root = real_data_root / "math-vision"
    path = data_root / f"responses-{model}.jsonl.gz"
    flags = ["--data.name=math_vision", "--data.split=test"]
    (system,) = run_eval_command(data_root, tmp_path, path, *flags)["systems"]
    assert system["accuracy"] == pytest.approx(expected, abs=0.5)
    assert system["accuracy_lenient"] > system["accuracy"]
    split = read_split(DataLocation(name="math_vision", root=str(data_root)), "test")
    references = dict(
        zip(split.get_column("question_id"), split.get_column("references"), strict=True)
    )
    answers = read_predicted_answers(tmp_path / f"predictions/responses-{model}.json")
    records = map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
    matches_official = [
        compute_math_accuracy(answers[int(record["id"])], references[record["id"]])
        == record["correct"]
        for record in records
    ]
    assert sum(matches_official) / len(matches_official) > 0.98
