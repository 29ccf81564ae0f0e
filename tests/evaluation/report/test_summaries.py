import html
import re
import shutil
import string
import subprocess
from random import Random

import numpy as np
import pytest
from markdown_it import MarkdownIt

import fusevqa
from benchmarks.workload import Question, write_split
from fusevqa.evaluation.intervals import RESAMPLE_COUNT, compute_bootstrap_p_value
from fusevqa.evaluation.report.formatting import describe_winner, format_p_value, format_points
from fusevqa.evaluation.report.latex import render_table_floats
from fusevqa.evaluation.report.tables import Table
from tests.evaluation.report.builders import MARKUP_NAME
from tests.samples import FIRST_IMAGE_PATH

SPECIAL_CHARACTERS = r"[a](b) | *c* _d_ <i> `e` $1 50% #2 &amp; {f} ~g ^h \input{x} http://a.b"
requires_latex = pytest.mark.skipif(
    not shutil.which("pdflatex"), reason="requires pdflatex and booktabs"
)


@pytest.fixture(scope="module")
def output_directory(color_dataset_root, tmp_path_factory):
    directory, jpeg = (
        tmp_path_factory.mktemp("summaries"),
        (color_dataset_root / FIRST_IMAGE_PATH).read_bytes(),
    )
    write_split(
        directory,
        "val",
        [(jpeg, [Question("Is it?", ["no"] * 10, f"{SPECIAL_CHARACTERS}\nmore")])] * 3,
    )
    systems = {"_says_yes_": lambda *_: "yes", "says_no": lambda *_: "no"}
    fusevqa.evaluate(systems, data={"root": directory}, out=directory)
    return directory


def test_rounding_is_symmetric_around_zero():
    values = [83.25, -83.25, 83.25 - 1e-12, 0.15, -0.04, 100]
    expected = ["+83.3", "-83.3", "+83.3", "+0.2", "0.0", "+100.0"]
    assert [format_points(value, signed=True) for value in values] == expected


def test_p_value_is_not_rounded_up_to_threshold():
    min_p_value = compute_bootstrap_p_value(np.ones(RESAMPLE_COUNT))
    values = [min_p_value, 0.002, 0.04998, 0.05]
    assert list(map(format_p_value, values)) == ["< 0.001", "0.002", "< 0.05", "0.050"]


def test_markdown_renders_as_tables(output_directory):
    rendered = MarkdownIt().enable("table").render((output_directory / "summary.md").read_text())
    assert rendered.count("<table>") == 2  # accuracy and differences
    assert f">{html.escape(SPECIAL_CHARACTERS)} more</th>" in rendered
    assert '<td>says_no - _says_yes_</td>\n<td style="text-align:right">+100.00<' in rendered


def test_latex_is_escaped(output_directory):
    text = (output_directory / "summary.tex").read_text()
    assert r"says\_no & 100.00 & 43.9--100.0 & 100.0 \\" in text
    assert r"says\_no $-$ \_says\_yes\_" in text
    assert r"\$1 50\% \#2 \&amp; \{f\}" in text
    assert r"\input" not in text


def test_latex_caption_states_both_significance_criteria(output_directory):
    text = (output_directory / "summary.tex").read_text()
    assert "chance if its interval includes zero, or if its p is 0.05 or more" in text


def find_latex_overflows(directory, tables):
    """Compile `tables` at ACL's column width, and return the overflow warnings."""
    (directory / "paper.tex").write_text(
        r"\documentclass[twocolumn,11pt]{article}\usepackage{booktabs}\textwidth=448pt "
        r"\textheight=700pt \begin{document}" + tables + r"\end{document}"
    )
    command = ["pdflatex", "-interaction=batchmode", "-halt-on-error", "paper"]
    assert subprocess.run(command, cwd=directory, capture_output=True).returncode == 0
    return re.findall(
        "Overfull.*|Float too large.*", (directory / "paper.log").read_text("latin-1")
    )


@requires_latex
def test_latex_fits_two_column_layout(output_directory, large_report, tmp_path):
    tables = "".join(
        (directory / "summary.tex").read_text() for directory in (output_directory, large_report)
    )
    assert find_latex_overflows(tmp_path, tables) == []


def make_random_table(seed):
    rng = Random(seed)

    def make_text(max_length):
        letters = rng.choice([string.ascii_letters, string.printable, "WM", "ab_/,= "])
        return "x" + "".join(rng.choices(letters, k=rng.randint(0, max_length)))

    column_count, max_length = rng.randint(1, 12), rng.choice([5, 20, 60])
    rows = [
        [make_text(max_length), *(f"-{row}.{column:02} ± 10.00" for column in range(column_count))]
        for row in range(rng.randint(1, 64))
    ]
    return Table("Random", ["System", *(make_text(20) for _ in range(column_count))], rows)


@requires_latex
def test_random_tables_fit_two_column_layout(tmp_path):
    tables = (render_table_floats(make_random_table(seed), "Random.") for seed in range(12))
    assert find_latex_overflows(tmp_path, r"\clearpage".join(tables)) == []


@pytest.mark.parametrize("seed", range(12))
def test_split_table_contains_each_value_once(seed):
    table = make_random_table(seed)
    values = re.findall(r"\$-\$(\d+\.\d\d) ", render_table_floats(table, ""))
    assert sorted(values) == sorted(cell[1:].split()[0] for row in table.rows for cell in row[1:])


def test_system_names_are_escaped(large_report):
    rendered = MarkdownIt().enable("table").render((large_report / "summary.md").read_text())
    assert f"<td>{html.escape(MARKUP_NAME)}</td>" in rendered
    escaped = r"{[}b{]} \textless{}i\textgreater{} 50\% a\_b \& c=d?\#+"
    assert escaped in (large_report / "summary.tex").read_text()


def test_insignificant_difference_has_no_winner(color_dataset_root, tmp_path):
    def answer_one_more_correctly(image, question):
        return "1" if question.startswith("How") and next(first_call, False) else "no"

    first_call = iter([True])
    systems = {
        "no": lambda *_: "no",
        "one_more": answer_one_more_correctly,
        "never": lambda *_: "?",
    }
    results = fusevqa.evaluate(systems, data={"root": color_dataset_root}, out=tmp_path)
    assert (
        describe_winner(results) == "No clear winner: one_more scores 23.33, against 20.00 for no"
    )


@pytest.mark.parametrize(("image_count", "has_winner"), [(2, False), (5, False), (6, True)])
def test_winner_requires_six_images(color_dataset_root, tmp_path, image_count, has_winner):
    jpeg = (color_dataset_root / FIRST_IMAGE_PATH).read_bytes()
    write_split(tmp_path, "val", [(jpeg, [Question("Is it?", ["no"] * 10)] * 4)] * image_count)
    systems = {"no": lambda *_: "no", "yes": lambda *_: "yes"}
    results = fusevqa.evaluate(systems, data={"root": tmp_path}, out=tmp_path)
    assert results.comparisons[0].p_value == 2 / 2**image_count  # Exact sign test
    assert describe_winner(results).startswith("no wins") == has_winner


def test_many_systems_list_only_pairs_with_best_system(color_dataset_root, tmp_path):
    systems = {word: lambda *_, word=word: word for word in ("a", "b", "c", "no", "d", "e", "f")}
    results = fusevqa.evaluate(systems, data={"root": color_dataset_root}, out=tmp_path)
    markdown = (tmp_path / "summary.md").read_text()
    assert (len(results.comparisons), markdown.count(" - ")) == (21, 6)
    assert "has every pair" in markdown
