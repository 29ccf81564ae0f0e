"""Browser tests of the gallery, the URL state and keyboard navigation."""

import re
import shutil
from itertools import product

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import fusevqa
from tests.evaluation.report.builders import BEST_NAME, MARKUP_NAME, evaluate_table

SELECTIONS = {
    "first": "0",
    "second": "1",
    "answerType": "0",
    "questionType": "0",
    "right": "0",
    "wrong": "1",
    "text": "many",
}


def set_controls(page, values):
    for name, value in values.items():
        (page.fill if name == "text" else page.select_option)(f"[name={name}]", value)


def traverse_history(page, delta):
    """Move by `delta` entries within the document, and wait for the `popstate` event.

    `page.go_back` returns on any navigation event, including the delayed one of an earlier
    `pushState`. A following `page.go_forward` then finds no next entry, and does nothing.
    """
    page.evaluate("() => { window.hasPopped = false; onpopstate = () => hasPopped = true; }")
    page.evaluate("delta => history.go(delta)", delta)
    page.wait_for_function("() => hasPopped")


def evaluate_with_types(directory, type_pairs, is_correct, **options):
    rows = [
        {"answer_type": answer_type, "question_type": question_type}
        for answer_type, question_type in type_pairs
    ]
    evaluate_table(directory, rows, np.where(is_correct, "yes", "no"), **options)


@pytest.mark.slow
def test_gallery_filters(small_report, open_report, cache_directory):
    page = open_report(small_report)
    match_count, question_texts = page.locator("#match-count"), page.locator(".question-text")
    expect(match_count).to_have_text("30 questions here.")
    page.click("#more")
    expect(question_texts).to_have_count(30)
    expect(page.locator("#more")).to_be_hidden()
    assert (
        page.locator(".card img").evaluate_all("nodes => nodes.map(node => node.naturalWidth)")
        == [56] * 12
    )
    expect(page.locator(".card").first).to_contain_text("baseline+strategy=greedy saw: ")
    page.select_option("[name=right]", label="text")
    page.select_option("[name=wrong]", label="pixels")
    expect(question_texts).to_have_text(["How many colors can you see here?"] * 6)
    expect(match_count).to_contain_text("text is right and pixels wrong on 6 questions")
    expect(page.locator(".question dd").first).to_have_text("1 \u00d78, 2, one")
    page.select_option("[name=answerType]", label="yes/no")
    expect(question_texts).to_have_count(0)
    page.select_option("[name=right]", label="pixels")
    page.select_option("[name=wrong]", label="text")
    expect(question_texts).to_have_text(["Red?"] * 3)
    page.select_option("[name=answerType]", label="Any")
    page.fill("[name=text]", "WALL")
    expect(question_texts).to_have_text(["What color is the wall?"] * 3)


@pytest.mark.slow
def test_disagreement_count_follows_filters(tmp_path, open_report):
    generator = np.random.default_rng(0)
    long_names = ["x" * 60 + middle + "x" * 60 for middle in "12"]  # Equal after truncation.
    type_pairs = [
        ("a", "null"),
        ("a", long_names[0]),
        ("a", long_names[1]),
        ("<b>", "null"),
        ("<b>", "__proto__"),
    ]
    question_types, is_correct = generator.choice(type_pairs, 300), generator.random((3, 300)) < 0.5
    evaluate_with_types(tmp_path, question_types.tolist(), is_correct, gallery=40)
    page = open_report(tmp_path)
    set_controls(page, {"right": "2", "wrong": "0"})
    match_count = page.locator("#match-count")
    for selection in product(["Any", "<b>", "a"], ["Any", "__proto__", "null", "x" * 50]):
        mask = is_correct[2] & ~is_correct[0]
        select_names = ("answerType", "questionType")
        for select_name, name, column in zip(
            select_names, selection, question_types.T, strict=True
        ):
            option = page.locator(f"[name={select_name}] option", has_text=re.compile(f"^{name}"))
            page.select_option(f"[name={select_name}]", option.get_attribute("value"))
            mask &= (name == "Any") | np.char.startswith(column, name)
        expect(match_count).to_contain_text(f"s2 is right and s0 wrong on {mask.sum()} questions")
    page.fill("[name=text]", "is it")
    expect(match_count).to_have_text(re.compile(r"^\d+ questions? here\.$"))


@pytest.mark.slow
def test_oversized_disagreement_tables_are_omitted(tmp_path, open_report):
    is_correct = np.random.default_rng(0).random((64, 2000)) < 0.5
    evaluate_with_types(
        tmp_path, [("ab"[index % 2], f"type {index}") for index in range(2000)], is_correct
    )
    assert (tmp_path / "report.html").stat().st_size < 10_000_000
    page = open_report(tmp_path)
    set_controls(page, {"right": "63", "wrong": "5", "answerType": "1"})
    match_count, count = page.locator("#match-count"), (is_correct[63] & ~is_correct[5])[1::2].sum()
    expect(match_count).to_contain_text(
        f"s63 is right and s5 wrong on {count} questions of this type."
    )
    for answer_type in ("1", ""):
        set_controls(page, {"answerType": answer_type, "questionType": "0"})
        expect(match_count).to_have_text(re.compile(r"^\d+ questions? here\.$"))


@pytest.mark.slow
def test_search_matches_words_in_any_order_and_ids(tmp_path, open_report):
    questions = [
        "How many dogs are there?",
        "What is the man holding?",
        "Is the woman's T-shirt red?",
        "Is the café 2.5 km from the man\u2019s dog?",
        "这是什么颜色",
    ]
    rows = [
        {"question_id": f"q-{10**index}", "image": f"day one/IMG_{index}.jpg", "question": text}
        for index, text in enumerate(questions)
    ]
    page = open_report(evaluate_table(tmp_path, rows, [["2", "kite", "no", "no", "c++"]]))
    for query, expected in {
        "man": [1, 3],
        " HOLDING  man ": [1],
        "dog, man's": [3],
        "kite what": [1],
        "What is the man holding?": [1],
        "shirt": [2],
        "t-shirt woman": [2],
        "cafe\u0301": [3],
        "caf": [],
        "2": [0],
        "2.5": [3],
        "颜色": [4],
        "c++": [4],
        ".*": [],
        "q-10": [1],
        "q-10 dogs": [],
        "img_2.jpg": [2],
        "IMG_2": [2],
        "day one/IMG_3.jpg": [3],
        "yes": [0, 1, 2, 3, 4],
    }.items():
        page.fill("[name=text]", query)
        actual = sorted(map(questions.index, page.locator(".question-text").all_text_contents()))
        assert (query, actual) == (query, expected)


@pytest.mark.slow
def test_card_shows_image_name_and_confidences(large_report, open_report):
    page = open_report(large_report)
    name = page.locator(".card figcaption").first.text_content()
    image_id = int(re.fullmatch(r"COCO_val2014_(\d{12}).jpg", name)[1])
    page.fill("[name=text]", str(image_id))
    expect(page.locator(".card figcaption")).to_have_text([name])
    page.click("#clear")
    for select_name, expected in (("right", "yes (90% sure)"), ("wrong", "no (20% sure)")):
        page.select_option(f"[name={select_name}]", label=BEST_NAME)
        answers = page.locator(".question").first.locator(".right, .wrong")
        expect(answers.nth(1)).to_have_text(expected)
        expect(answers.nth(2)).not_to_contain_text("sure")
        page.click("#clear")


def assert_view_state(page, is_filtered):
    """Assert that the controls and the page show `SELECTIONS`, or else the default state."""
    differences = ["+100.0", "-33.3" if is_filtered else "+33.3", "-100.0"]
    expect(page.locator("#type-chart .value b")).to_have_text(differences)
    expect(page.locator("#match-count")).to_contain_text(
        f"{6 if is_filtered else 30} questions here."
    )
    defaults = dict.fromkeys(SELECTIONS, "") | {"first": "1", "second": "0"}
    for name, value in (SELECTIONS if is_filtered else defaults).items():
        expect(page.locator(f"[name={name}]")).to_have_value(value)


@pytest.mark.slow
@pytest.mark.parametrize("navigation", ["back", "forward", "reload", "navigation link", "new tab"])
def test_selections_persist_across_navigation(small_report, open_report, navigation):
    page = open_report(small_report)
    set_controls(page, SELECTIONS)
    if navigation == "back":
        page.goto("about:blank")
        page.go_back()
    elif navigation == "forward":
        traverse_history(page, -1)
        expect(page.locator("[name=text]")).to_have_value("")
        traverse_history(page, 1)
    elif navigation == "new tab":
        page = open_report(small_report, fragment=page.evaluate("location.hash"))
        expect(page.locator("#filters")).to_be_in_viewport()
    else:
        if navigation != "reload":
            page.click("nav >> text=Method")
            expect(page.locator("#method")).to_be_in_viewport()
        page.reload()
    assert_view_state(page, is_filtered=True)


def test_back_undoes_one_selection_or_typed_query(small_report, open_report):
    page = open_report(small_report)
    page.select_option("[name=answerType]", label="other")
    page.locator("[name=text]").press_sequentially("wall")
    expect(page).to_have_url(re.compile(r"#/gallery\?answerType=other&text=wall$"))
    traverse_history(page, -1)
    expect(page.locator("#match-count")).to_have_text("15 questions here.")
    traverse_history(page, -1)
    assert_view_state(page, is_filtered=False)


def test_clear_button_resets_filters(small_report, open_report):
    page = open_report(small_report)
    set_controls(page, {name: SELECTIONS[name] for name in list(SELECTIONS)[2:]})
    page.press("#clear", "Enter")
    assert_view_state(page, is_filtered=False)
    expect(page).to_have_url(re.compile("#/gallery$"))
    expect(page.locator("#clear")).to_be_focused()


def test_url_encodes_names_and_reports_unknown_values(large_report, open_report):
    page = open_report(large_report)
    page.select_option("[name=wrong]", label=MARKUP_NAME)
    other_page = open_report(
        large_report, fragment=page.evaluate("location.hash") + "&right=%3Cb%3Egone%"
    )
    expect(other_page.locator("[name=wrong] :checked")).to_have_text(MARKUP_NAME)
    expect(other_page.locator("#match-count")).to_have_text(
        page.locator("#match-count").text_content()
    )
    expect(other_page.locator("#gallery .note")).to_contain_text(
        'names "<b>gone%", which this report'
    )


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 360])
def test_click_opens_lightbox_and_back_closes_it(tmp_path, open_report, width):
    Image.new("RGB", (2000, 1500)).save(tmp_path / "0.jpg")
    page = open_report(evaluate_table(tmp_path, [{}], [["yes"]]), width)
    page.fill("[name=text]", "it")
    page.click(".card img")
    lightbox_image = page.locator("dialog img")
    expect(lightbox_image).to_have_js_property("naturalWidth", 1024)
    assert lightbox_image.bounding_box()["width"] >= 640
    expect(page.locator("dialog")).to_contain_text("0.jpg")
    expect(page.locator("dialog .drag-hint")).to_be_visible(visible=width < 640)
    traverse_history(page, -1)
    expect(lightbox_image).to_be_hidden()
    expect(page.locator("[name=text]")).to_have_value("it")


def test_keyboard_navigation_preserves_focus(small_report, open_report):
    page = open_report(small_report)
    page.press("nav >> text=Gallery", "Enter")
    for _ in range(7):  # Five filters, the Clear button, and the first image.
        page.keyboard.press("Tab")
    image_buttons = page.locator(".card button")
    page.keyboard.press("Enter")
    expect(page.locator("dialog button")).to_be_focused()
    page.keyboard.press("Escape")
    expect(image_buttons.first).to_be_focused()
    page.wait_for_function("() => !history.state.isLightboxOpen")  # The entry is popped.
    for _ in range(8):
        page.keyboard.press("Tab")
    expect(page.locator("#more")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".card").nth(8)).to_be_in_viewport()
    page.keyboard.press("Tab")
    expect(image_buttons.nth(8)).to_be_focused()


def test_missing_or_corrupt_image_does_not_hide_other_images(tmp_path, open_report):
    Image.new("RGB", (40, 30)).save(tmp_path / "0.jpg")
    (tmp_path / "1.jpg").write_bytes(b"not a photo")
    page = open_report(evaluate_table(tmp_path, [{}] * 3, [["yes"] * 3]))
    expect(page.locator(".card img")).to_have_js_property("naturalWidth", 40)
    names = sorted(page.locator(".card figcaption").all_text_contents())
    assert names == ["0.jpg", "1.jpg (not shown)", "2.jpg (not shown)"]
    expect(page.locator("#gallery .note").first).to_contain_text("2 of its 3 photos could not be")


def test_predictions_file_without_images_has_gallery(
    writable_dataset_root, small_report, tmp_path, open_report
):
    shutil.rmtree(writable_dataset_root / "val2014")
    fusevqa.evaluate(
        small_report / "predictions/pixels.json", data={"root": writable_dataset_root}, out=tmp_path
    )
    page = open_report(tmp_path)
    expect(page.locator("h1")).to_have_text("pixels scores 80.00")
    expect(page.locator("#gallery")).to_contain_text("12 of its 12 photos could not be found")
    expect(page.locator("#match-count")).to_have_text("30 questions here.")
