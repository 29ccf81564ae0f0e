"""Browser tests of the page: responsive layout, printing, copying and HTML escaping."""

import json

import pytest
from playwright.sync_api import expect

import fusevqa
from benchmarks.workload import Question, write_split
from tests.evaluation.report.builders import BEST_NAME, MARKUP_NAME, convert_pdf
from tests.samples import FIRST_IMAGE_PATH

MARKUP = "</script><!--<img src=x onerror=document.title=1> &amp; {{ 1 }} \u2028<b>x</b>"


EXPAND_DETAILS_SCRIPT = "nodes => nodes.forEach(node => node.open = true)"
# Returns the texts that overflow the viewport, and the numbers that wrap onto a second line.
FIND_CLIPPED_TEXT_SCRIPT = """() =>
  [...document.querySelectorAll("td, th, .value, .verdict, h3, text, .plot small")]
  .filter((element) => {
    const range = new Range();
    range.selectNodeContents(element);
    const { left, right } = range.getBoundingClientRect();
    const isNumber = element.matches("td") && /^[\\d.,+-]+$/.test(element.textContent);
    const isWrapped = isNumber && range.getClientRects().length > 1;
    return left < 0 || right > document.documentElement.clientWidth || isWrapped;
  }).map((element) => element.textContent)"""


@pytest.mark.slow
def test_no_text_is_clipped_at_any_width(large_report, open_report):
    page = open_report(large_report)
    page.locator("details").evaluate_all(EXPAND_DETAILS_SCRIPT)
    for width in (1280, 900, 700, 580, 360, 320):
        page.set_viewport_size({"width": width, "height": 800})
        assert (width, page.evaluate(FIND_CLIPPED_TEXT_SCRIPT)) == (width, [])
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    # At this width the header row is hidden, so each cell shows its own heading.
    cell = page.locator("#speed td", has_text="13,474").first
    assert cell.evaluate("cell => getComputedStyle(cell, '::before').content") == '"Answers"'


@pytest.mark.slow
def test_print_includes_expanded_tables_and_omits_controls(large_report, open_report):
    page = open_report(large_report, fragment="#/gallery?text=color")
    page.locator("#types details").evaluate_all(EXPAND_DETAILS_SCRIPT)
    words = convert_pdf(page.pdf(format="A4"), "pdftotext", "-raw", "-", "-").decode().split()
    last_column = page.locator("#types td:last-child").all_text_contents()
    assert {"13,474", "80.00", "coverage", "gaussian_noise", *last_column} <= set(words)
    text = " ".join(words)
    assert text.count("What color here?") == 8
    assert not [label for label in ("Who is here?", "Copy", "Clear filters") if label in text]


def test_copy_buttons_write_table_to_clipboard(large_report, open_report):
    page = open_report(large_report)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    for language, suffix in (("LaTeX", "tex"), ("Markdown", "md")):
        page.get_by_label(f"Copy {language}: Paired differences").press("Enter")
        expect(page.locator("#paste")).to_contain_text("Copied.")
        clipboard_text = page.evaluate("navigator.clipboard.readText()")
        table = clipboard_text.partition("\n")[2].strip()
        assert table in (large_report / f"summary.{suffix}").read_text()
        assert "+0.25" in table
        assert "80.00" not in table


def test_copy_selects_text_without_clipboard_api(large_report, open_report):
    page = open_report(large_report)
    page.evaluate("delete Navigator.prototype.clipboard")
    page.get_by_label("Copy Markdown: Accuracy").click()
    expect(page.locator("#paste")).to_contain_text("Press Ctrl+C")
    assert f"| {BEST_NAME} | 80.00 ± 1.00 |" in page.evaluate("String(getSelection())")


def test_system_names_are_rendered_verbatim(large_report, open_report):
    page = open_report(large_report)
    for selector in ("h1", "#summary .label", "#types th", "#robustness h3", ".card dt", "option"):
        assert any(MARKUP_NAME in text for text in page.locator(selector).all_text_contents())
    assert page.locator("i").count() == 0


def test_user_and_model_text_is_escaped(color_dataset_root, tmp_path, open_report):
    class MarkupSystem(fusevqa.System):
        def __init__(self, context):
            self.description = {"note": MARKUP, MARKUP: {"prompt": MARKUP}}

        def describe(self, photos):
            return dict.fromkeys(photos, MARKUP)

        def answer(self, batches):
            return (["w" * 900] for _ in batches)

    jpeg = (color_dataset_root / FIRST_IMAGE_PATH).read_bytes()
    write_split(tmp_path, "val", [(jpeg, [Question(MARKUP, [MARKUP] * 10, MARKUP)])])
    (tmp_path / "external.json").write_text(json.dumps([{"question_id": 1000, "answer": MARKUP}]))
    systems = {MARKUP[:30]: MarkupSystem, "external": tmp_path / "external.json"}
    fusevqa.evaluate(systems, data={"root": tmp_path}, out=tmp_path)
    page = open_report(tmp_path, 360)
    for selector in (".question-text", ".caption", ".right .answer", "#method .verbatim >> nth=-2"):
        assert page.locator(selector).text_content() == MARKUP
    expect(page.locator("#types h3")).to_contain_text("<b>x</b>")
    assert (page.locator("img").count(), page.locator("script").count()) == (1, 2)
    assert page.locator("b", has_text="x").filter(has_not_text="saw").count() == 0
    assert page.title() == "vqav2 val: fusevqa"
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
