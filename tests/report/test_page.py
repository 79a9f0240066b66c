"""The page, in a real browser."""

import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

import circuitmatch as cm
from circuitmatch.records.report import Report

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="no Chromium")
HOSTILE = "</script><img/src=x/onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        flags = ["--disable-background-networking"]
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a result's page, and fails if that asks for anything, raises, or opens a dialog."""
    page, events = browser.new_page(viewport={"width": 1_200, "height": 800}), []
    for event in ("pageerror", "dialog", "request"):
        page.on(event, lambda x: events.append(x))

    def show(result):
        result.save(tmp_path)
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield show
    assert [x.url for x in events] == [(tmp_path / "report.html").as_uri()]


def cells(page, step):
    return page.locator("#viewer-steps tr").filter(has_text=step).locator("td").all_inner_texts()


def test_the_first_screen_has_the_answers_and_each_steps_heads(opened, analysed):
    page = opened(analysed("unique_copy"))
    grids = page.locator(".grids").bounding_box()
    assert grids["y"] + grids["height"] < 800
    assert page.locator(".grids figcaption code").all_inner_texts()[0] == "CP, PRED"
    titles = page.locator(".grid td[title]").evaluate_all("x => x.map(y => y.title)")
    assert titles == ["L0H0: 1.00", "L1H0: 1.00", "L1H0: 1.00"]
    assert page.evaluate("[...document.images].every(x => x.naturalWidth)")
    for width in (1_200, 420):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.usefixtures("unrendered")
def test_the_viewer_is_driven_from_the_keyboard_and_keeps_tokens_as_text(opened, trained, example):
    result = cm.analyze(trained("d2"), example("d2"), settings=cm.Settings(pairs=96, sequences=400))
    text = result.report.model_dump_json().replace('"b"', f'"{HOSTILE}"')
    page = opened(cm.Alignment(Report.model_validate_json(text)))
    page.focus("#viewer-input")
    page.keyboard.press("End")
    assert "A longer input that fails" in page.locator("#viewer-input :checked").inner_text()
    said = re.search(r"says (.*), and the model says (.*)\.", page.inner_text("#viewer-answer"))
    assert said[1] != said[2] and page.locator("#viewer-tokens .here.wrong").count() == 1

    tokens = page.locator("#viewer-tokens span").all_inner_texts()
    assert {*tokens[1:]} - {"<eos>"} == {"a", HOSTILE}
    page.keyboard.press("Tab")
    page.keyboard.press("Home")
    for place in range(1, 6):
        page.keyboard.press("ArrowRight")
        depth = tokens[: place + 1].count("a") - tokens[: place + 1].count(HOSTILE)
        _, wanted, held, _ = cells(page, "DEPTH")
        assert int(wanted) == depth and abs(float(held) - depth) < 0.5
    keys = page.locator("#viewer-attention .strip span")
    weights = [float(x.get_attribute("title").split()[-1][:-1]) for x in keys.all()]
    assert keys.all_inner_texts() == tokens[:6] and sum(weights) == pytest.approx(100, abs=3)
    page.locator("#viewer-tokens span").nth(2).click()
    assert page.inner_text("#viewer-answer").startswith("Position 2,")
