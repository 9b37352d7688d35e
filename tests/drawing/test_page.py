"""The stepper, in a real browser with no network."""

import shutil

import numpy as np
import pytest

import tinygrad_rl as tg
from examples import gallery

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def tab():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        yield browser.new_context(offline=True).new_page()
        browser.close()


@pytest.fixture
def show(tab, tmp_path):
    """Open a drawing's page. It must raise no error, and load nothing but itself."""
    path, requests, errors = tmp_path / "page.html", [], []
    listeners = {
        "request": lambda r: requests.append(r.url),
        "pageerror": lambda e: errors.append(e),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def open_page(drawing):
        tab.goto(drawing.save(path).as_uri())
        return tab

    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert (errors, requests) == ([], [path.as_uri()])


def words(page, selector):
    return " ".join(page.inner_text(selector).split())


def visible(page):
    """Return the text that can be seen in the picture."""
    return page.eval_on_selector_all(
        "svg text",
        "all => all.filter(t => getComputedStyle(t).visibility == 'visible')"
        ".map(t => t.textContent).join('')",
    )


def press(page, key, times=1):
    for _ in range(times):
        page.keyboard.press(key)


def click_text(page, text):
    box = page.locator("svg text", has_text=text).first.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def test_steps_go_forward_then_backward_and_reveal_their_numbers(show, q):
    page = show(tg.draw(q, "neurons"))
    assert "w₁₁₁ = 0.3" in visible(page) and "0.657" not in visible(page)
    assert page.is_disabled("#previous")
    page.click("#next")
    assert words(page, "#step-lines") == (
        "z₁₁ = w₁₁₁·y₀₁ + w₁₂₁·y₀₂ + b₁₁ = 0.3 · 1 + 0.5 · 0.5 + 0.1 = 0.65 "
        "y₁₁ = σ(z₁₁) = σ(0.65) = 0.657"
    )
    assert "0.657" in visible(page) and "0.5926" not in visible(page)
    press(page, "ArrowRight", 2)
    assert words(page, "#phase") == "Forward"
    assert "0.5926" in visible(page) and "∂Q" not in visible(page)
    press(page, "ArrowRight")
    assert words(page, "#phase") == "Backward"
    assert "∂Q/∂z₂₁ = 0.2414" in visible(page) and "0.03808" not in visible(page)
    press(page, "End")
    assert "∂Q/∂w₁₁₁ = ∂Q/∂z₁₁ · y₀₁ = 0.03808 · 1 = 0.03808" in words(page, "#step-lines")
    assert "∂Q/∂w₁₁₁ = 0.03808" in visible(page) and page.is_disabled("#next")
    press(page, "ArrowLeft")
    assert "∂Q/∂y₁₁ = ∂Q/∂z₂₁ · w₂₁₁ = 0.2414 · 0.7 = 0.169" in words(page, "#step-lines")
    assert "∂Q/∂w₁₁₁" not in visible(page)
    page.click("#first")
    assert words(page, "#counter") == "Step 0 of 9"


def test_the_operations_view_adds_what_each_reader_sends_back(show):
    x = tg.Tensor(3.0, requires_grad=True, name="x")
    u = (x * x).named("u")
    page = show(tg.draw((u * u + u).named("y")))
    press(page, "ArrowRight")
    assert words(page, "#step-lines") == "u = x × x = 3 × 3 = 9"
    press(page, "End")
    press(page, "ArrowLeft")
    assert words(page, "#step-lines").endswith("= 1 · 9 + 1 · 9 + 1 · 1 = 19")
    click_text(page, "∂y/∂y")
    assert words(page, "#derivation-text") == ""
    page.select_option("#weights", label="x")
    assert "backprop 114 ✓" in words(page, "#derivation-text")


def test_clicking_a_weight_shows_its_derivation_and_its_path(show, q):
    page = show(tg.draw(q, "neurons"))
    click_text(page, "w₁₁₁")
    assert "0.2414 · 0.7 · 0.2253 · 1" in words(page, "#derivation-text")
    assert page.locator(".edge.on-path").count() == 2
    click_text(page, "b₂₁")
    assert "0.2414" in words(page, "#derivation-text") and "0.7" not in words(
        page, "#derivation-text"
    )
    assert page.locator(".edge.on-path").count() == 0
    press(page, "Escape")
    assert page.locator(".on-path").count() == 0 and page.is_visible("#hint")


def test_the_highlighted_weight_is_chosen_and_its_paths_show_one_by_one(show):
    page = show(gallery.several_paths())
    assert page.locator("#weights option:checked").text_content() == "w₁₁₂"
    assert page.locator(".edge.on-path").count() == 5
    page.click("#paths button >> nth=1")
    assert page.locator(".edge.on-path").count() == 3


def test_the_picture_pans_and_zooms_about_the_pointer(show, q):
    page = show(tg.draw(q, "neurons"))

    def place():
        box = page.locator("#n2 path").bounding_box()
        return np.array([box["x"], box["y"], box["width"]])

    start = place()
    page.mouse.move(40, 100)
    page.mouse.down()
    page.mouse.move(140, 150, steps=3)
    page.mouse.up()
    assert place() == pytest.approx(start + np.array([100, 50, 0]), abs=1)
    page.click("#fit")
    page.mouse.move(*start[:2])
    page.mouse.wheel(0, -300)
    page.wait_for_function(f"n2.getBoundingClientRect().width > {1.5 * start[2]}")
    assert place()[:2] == pytest.approx(start[:2], abs=3)
    press(page, "0")
    page.click("#zoom-in")
    assert place()[2] == pytest.approx(1.25 * start[2], rel=0.01)


def test_names_stay_text(show, odd_name):
    weight = tg.Parameter(2.0, name=odd_name)
    page = show(tg.draw((weight * 3).named(f"{odd_name}!"), highlight=weight))
    press(page, "End")
    assert odd_name in page.title() and odd_name in visible(page)
    for place in ("#step-lines", "#derivation-text", "#weights"):
        assert odd_name in page.text_content(place)
    assert page.locator("script").count() == 2 and page.locator("img").count() == 0
