"""Fixtures that build reports, and open them in Chromium or Chrome from the PATH."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

import fusevqa
from tests.evaluation.report import builders
from tests.samples import CPU_CONFIG

BROWSER_NAMES = ("chromium", "chromium-browser", "google-chrome", "chrome")


@pytest.fixture(scope="module")
def browser():
    if not (executable := next(filter(None, map(shutil.which, BROWSER_NAMES)), None)):
        pytest.skip("requires Chromium or Chrome on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def open_report(browser):
    """Opens a directory's report.html. Any other request, or any console output, fails the test."""
    context, errors = browser.new_context(offline=True), []

    def open_page(directory, width=1280, height=800, fragment=""):
        page, url = context.new_page(), (directory / "report.html").as_uri()
        page.set_viewport_size({"width": width, "height": height})
        page.on("pageerror", errors.append)
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: request.url == url or errors.append(request.url))
        page.goto(url + fragment)
        return page

    yield open_page
    context.close()
    assert errors == []


@pytest.fixture(scope="session")
def small_report(color_dataset_root, baseline_config_path, tmp_path_factory):
    """The output directory of a real evaluation of three systems, with a corruption sweep."""
    directory = tmp_path_factory.mktemp("small_report")
    data = {
        "root": color_dataset_root,
        "corruptions": "gaussian_noise,contrast,jpeg",
        "severities": [1, 5],
    }
    systems = {
        "text": builders.answer_from_text,
        "pixels": builders.answer_from_pixels,
        "baseline+strategy=greedy": f"{baseline_config_path},strategy=greedy",
    }
    fusevqa.evaluate(systems, data=data, out=directory, **CPU_CONFIG)
    return directory


@pytest.fixture(scope="session")
def large_report(tmp_path_factory):
    return builders.write_large_report(tmp_path_factory.mktemp("large_report"))
