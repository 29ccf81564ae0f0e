"""Browser tests of the report's charts."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import fusevqa
from benchmarks.workload import Question, write_split
from fusevqa.evaluation.report.formatting import format_points
from tests.evaluation.report.builders import (
    BEST_NAME,
    LONG_NAME,
    MARKUP_NAME,
    answer_from_text,
    convert_pdf,
)
from tests.samples import CPU_CONFIG, to_image_bytes


def get_cell_texts(rows):
    return rows.evaluate_all("nodes => nodes.map(row => [...row.children].map(e => e.textContent))")


def test_summary_shows_winner_and_type_differences(small_report, open_report):
    page = open_report(small_report)
    expect(page.locator("h1")).to_have_text("pixels wins with 80.00, 40.00 above text")
    expect(page.locator("#summary .chart").nth(1)).to_contain_text("pixels \u2212 text +40.00")
    labels, differences = page.locator("#type-chart .label"), page.locator("#type-chart .value b")
    expect(labels).to_have_text(["what color (15)", "red? (9)", "how many (6)"])
    expect(differences).to_have_text(["+100.0", "+33.3", "-100.0"])
    gain, _, loss = (bar.bounding_box() for bar in page.locator("#type-chart .bar").all())
    assert loss["x"] + loss["width"] == pytest.approx(gain["x"], abs=1)
    page.select_option("[name=first]", label="text")
    page.select_option("[name=second]", label="pixels")
    expect(differences).to_have_text(["+100.0", "-33.3", "-100.0"])
    expect(page.locator("#speed tbody tr").first).to_contain_text("text210")


def test_sweep_has_curves_for_each_family(small_report, open_report):
    page = open_report(small_report)
    expect(page.locator("#robustness g polyline")).to_have_count(3 * 3)
    sweep = json.loads((small_report / "results.json").read_text())["systems"][1]["robustness"]
    accuracies = [sweep["by_condition"][f"gaussian_noise-{level}"]["accuracy"] for level in (1, 5)]
    assert accuracies[1] < 80
    tooltips = page.locator("#robustness .plot").first.locator("g").nth(1).locator("title")
    expect(tooltips).to_have_text(
        ["pixels: 80.00", *(f"pixels: {format_points(value)}" for value in accuracies)]
    )


def test_heat_map_shows_clean_score_drops_and_families(large_report, open_report):
    heat_map = open_report(large_report).locator("#robustness .wide figure").first
    expect(heat_map.locator("h3")).to_have_text(f"{BEST_NAME} scores 80.00 on clean photos")
    cells = ["78.0 2.0", "76.0 4.0", "74.0 6.0", "72.0 8.0", "70.0 10.0", "74.0 6.0"]
    assert get_cell_texts(heat_map.locator("tbody tr")) == [
        ["noise mean drop 6.00"],
        ["gaussian_noise", *cells],
        ["impulse_noise", *cells],
        ["digital mean drop 6.00"],
        ["jpeg", *cells],
    ]


def test_seeds_are_shown_as_mean_and_deviation(large_report, open_report):
    page = open_report(large_report)
    expect(page.locator("#summary .row").first).to_contain_text(
        f"{BEST_NAME} (3 seeds) 80.00 ± 1.00 ("
    )
    seed_rows = page.locator("details", has_text="Each seed").locator("tbody tr")
    assert get_cell_texts(seed_rows) == [
        [f"{BEST_NAME}, seed {seed}", f"{79 + seed}.00"] for seed in range(3)
    ]
    expect(page.locator("#gallery")).to_contain_text(
        f"{BEST_NAME} are those of its median seed, 1."
    )


def test_pair_chart_matches_table_including_significance(large_report, open_report):
    page = open_report(large_report)
    chart = get_cell_texts(page.locator("#summary .with-verdict .row"))
    table = get_cell_texts(page.locator("#summary table").nth(1).locator("tbody tr"))
    assert [[pair.replace("\u2212", "-"), *cells] for pair, _, *cells in chart] == [
        [pair, f"{difference} ({interval})", verdict]
        for pair, difference, interval, _, verdict in table
    ]
    assert (table[0][:2], table[0][-1]) == (
        [f"{BEST_NAME} - {MARKUP_NAME}", "+0.25"],
        "could be chance",
    )
    assert table[-1][-1] == "unlikely to be chance"
    all_pairs = get_cell_texts(page.locator("#summary details details tbody tr"))
    assert len(all_pairs) == 45
    assert ["< 0.001", "unlikely to be chance"] in [row[-2:] for row in all_pairs]


def test_type_chart_intervals_match_results(large_report, open_report):
    page, results = (
        open_report(large_report),
        json.loads((large_report / "results.json").read_text()),
    )
    pair = results["comparisons"][0]
    for sign, names in (
        (1, [pair["first"], pair["second"]]),
        (-1, [pair["second"], pair["first"]]),
    ):
        for select_name, name in zip(("first", "second"), names, strict=True):
            page.select_option(f"[name={select_name}]", label=name)
        expected = {}
        for name, estimate in pair["by_question_type"].items():
            bounds = sorted(sign * bound for bound in estimate["interval"])
            texts = (
                format_points(value, signed=True)
                for value in (sign * estimate["difference"], *bounds)
            )
            expected[f"{name} (80)"] = "{} ({} to {})".format(*texts)
        assert {
            row[0]: row[2] for row in get_cell_texts(page.locator("#type-chart .row"))
        } == expected
        expect(page.locator("#type-chart .interval")).to_have_count(5)
        expect(page.locator("#pair-overall")).to_contain_text(f"types: {-5 * sign:+.2f} (")


def test_pair_without_type_intervals_shows_notice(large_report, open_report):
    page = open_report(large_report, fragment="#/types?first=s0&second=s1")
    expect(page.locator("#type-chart .value")).to_have_text(["-5.0"] * 4 + ["-6.3"])
    expect(page.locator("#without-intervals")).to_be_visible()
    page.select_option("[name=second]", label="s0")
    expect(page.locator("#pair-overall")).to_have_text("Choose two different systems.")


def test_calibration_and_coverage_points_match_results(large_report, open_report):
    page = open_report(large_report)
    plot = page.locator("#reliability figure", has_text=BEST_NAME)
    expect(plot.locator("h3")).to_contain_text("calibration error 12.0")  # 0.8 * 10 + 0.2 * 20

    def get_coordinates(group):
        script = (
            "nodes => nodes.map(dot => [dot.cx, dot.cy].map(e => e.baseVal.valueInSpecifiedUnits))"
        )
        return group.locator("circle").evaluate_all(script)

    assert get_coordinates(plot) == [[20, 100], [90, 0]]
    expect(page.locator("#coverage text")).to_contain_text(["70", "100", "0", "100"])
    assert get_coordinates(page.locator("#coverage g").nth(1)) == [
        [80, 0],
        pytest.approx([100, 66.67]),
    ]
    assert get_cell_texts(page.locator("#confidence tbody tr"))[:2] == [
        [BEST_NAME, "90.0%", "80.0%", "100.00"],
        [BEST_NAME, "20.0%", "100.0%", "80.00"],
    ]
    expect(page.locator("#coverage .legend span")).to_have_text([LONG_NAME, BEST_NAME])
    expect(page.locator("#confidence")).to_contain_text(f"no confidences from {MARKUP_NAME}, s0,")


@pytest.fixture(scope="module")
def marker_report(tmp_path_factory):
    """A report with every marker type. Noise lowers two tied systems, and raises a third."""

    def answer_yes_if_clean(image, question):
        return "yes" if np.std(image) < 1 else "no"

    def answer_yes_if_noisy(image, question):
        return "no" if np.std(image) < 1 else "yes"

    directory = tmp_path_factory.mktemp("marked")
    common, rare = [Question("Is it?", ["yes"] * 10)] * 10, [Question("Red?", ["yes"] * 10)]
    images = [to_image_bytes(Image.new("L", (40, 40), gray_level)) for gray_level in range(99, 109)]
    write_split(
        directory, "val", [(image, common + rare * (image is images[0])) for image in images]
    )
    data = {"root": directory, "corruptions": "gaussian_noise", "severities": [5]}
    fusevqa.evaluate(
        {"a": answer_yes_if_clean, "b": answer_yes_if_clean, "c": answer_yes_if_noisy},
        data=data,
        out=directory,
        **CPU_CONFIG,
    )
    return directory


def render_pixels(page, medium):
    """Return [height, width, RGB]. A PDF is one page, so its coordinates match the DOM's."""
    if medium == "pdf":
        pdf = page.pdf(**{side: f"{size}px" for side, size in page.viewport_size.items()})
        image_bytes = convert_pdf(pdf, "pdftoppm", "-r", "96", "-singlefile", "-")
    else:
        image_bytes = page.screenshot()
    return np.asarray(Image.open(io.BytesIO(image_bytes)).convert("RGB"), dtype=int)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("medium", ["screen", "pdf", "forced colors"])
def test_markers_are_distinguishable_in_every_medium(marker_report, open_report, medium, scheme):
    page = open_report(marker_report, 720, height=3000)
    forced_colors = "active" if medium == "forced colors" else "none"
    page.select_option("[name=second]", label="c")
    media = "print" if medium == "pdf" else "screen"
    page.emulate_media(media=media, color_scheme=scheme, forced_colors=forced_colors)
    pixels = render_pixels(page, medium)
    background, blue, orange, green = pixels[0, 0], (86, 180, 233), (230, 159, 0), (0, 158, 115)

    def crop_elements(selector):
        boxes = page.locator(selector).evaluate_all(
            "nodes => nodes.map(node => node.getBoundingClientRect())"
            ".map(box => [box.x, box.y, box.width, box.height])"
        )
        return [pixels[round(y) : round(y + h), round(x) : round(x + w)] for x, y, w, h in boxes]

    def sample_centers(selector, y_fraction=0.5):
        return [
            region[int(y_fraction * len(region)), region.shape[1] // 2]
            for region in crop_elements(selector)
        ]

    def is_close(colors, color):
        return np.abs(colors - np.array(color)).max(axis=-1) < 30

    tie, *wins = sample_centers(".dot")
    assert is_close(tie, background)
    assert is_close(wins, 255 - background).tolist() == [True, True]
    assert is_close(sample_centers("#summary .bar >> visible=true"), [blue, orange]).all()
    faded_blue = 0.4 * np.array(blue) + 0.6 * background
    # Sample above the center, which the interval line covers.
    assert is_close(sample_centers("#type-chart .bar", y_fraction=0.25), [blue, faded_blue]).all()

    cells = crop_elements(".heat td:last-child")
    red_minus_blue = [np.median(region[..., 0] - region[..., 2]) for region in cells]
    assert red_minus_blue == pytest.approx([119, 119, -119], abs=5)
    text_masks = [np.abs(region - background).min(axis=-1) > 170 for region in cells]
    assert all(mask.any() for mask in text_masks)
    assert [mask.sum(axis=1).max() > 25 for mask in text_masks] == [
        False,
        False,
        True,
    ]  # Underlined.

    colors = (blue, orange, green)
    legend_masks = [
        is_close(*pair) for pair in zip(crop_elements(".legend span"), colors, strict=True)
    ]
    # The dash patterns also differ, for grayscale printing.
    dash_counts = [
        np.diff(mask.any(axis=0), prepend=False, append=False).sum() // 2 for mask in legend_masks
    ]
    assert 1 == dash_counts[0] < dash_counts[1] < dash_counts[2]
    curves = crop_elements("#robustness .plot")[0]
    assert all(is_close(curves, color).sum() > 100 for color in (orange, green))


@pytest.mark.slow
def test_curve_styles_are_unique_and_match_legend(marker_report, tmp_path, open_report):
    data = {"root": marker_report, "corruptions": "contrast", "severities": [1]}
    systems = {f"s{index}": answer_from_text for index in range(17)}
    fusevqa.evaluate(systems, data=data, out=tmp_path, **CPU_CONFIG)
    page = open_report(tmp_path)
    script = (
        "nodes => nodes.map(node => getComputedStyle(node)).map(s => s.stroke + s.strokeDasharray)"
    )
    legend_styles, curve_styles = (
        page.locator(f"{selector} polyline").evaluate_all(script) for selector in (".legend", "g")
    )
    assert legend_styles == curve_styles
    assert len(set(legend_styles)) == 17
