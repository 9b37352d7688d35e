"""The stepper, in a real browser with no network."""

import numpy as np
import pytest

import tinygrad_rl as tg
from examples import gallery
from tests.browsers import PHONE, chromium, visible, words


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        yield browser.new_context(offline=True).new_page()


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
    wider = f"box => box.getBoundingClientRect().width > {1.5 * start[2]}"
    page.wait_for_function(wider, arg=page.locator("#n2").element_handle())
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


def test_weights_are_listed_by_name_and_a_new_one_is_read_from_its_top(show):
    page = show(gallery.several_paths())
    names = page.locator("#weights option").all_text_contents()[1:]
    assert names == sorted(names) and len(set(names)) == len(names) > 8
    page.eval_on_selector("#derivation", "panel => panel.scrollTop = 60")
    assert page.eval_on_selector("#derivation", "panel => panel.scrollTop") == 60
    page.select_option("#weights", label="w₁₁₁")
    assert page.eval_on_selector("#derivation", "panel => panel.scrollTop") == 0


def test_digits_reach_the_steps_and_the_derivation(show, q):
    page = show(tg.draw(q, "neurons", "w_111", digits=2))
    press(page, "End")
    assert "= 0.038 · 1 = 0.038 " in words(page, "#step-lines")
    assert "backprop 0.038 ✓" in words(page, "#derivation-text")


def test_practice_hides_each_number_until_it_is_typed(show, q):
    page = show(tg.draw(q, "neurons", "w_111"))
    press(page, "p")
    replies = {"0.7": "Not yet", "-0.65": "sign", "abc": "Type a number", "1,000": "1000 or 1.000"}
    for wrong, reply in replies.items():
        page.fill("#answer", wrong)
        press(page, "Enter")
        assert reply in words(page, "#step .refusal")
        assert "0.65" not in visible(page) + words(page, "#step-lines")
    assert not page.is_visible("#derivation-text")
    assert set(page.locator("svg title").all_text_contents()) == {""}
    page.fill("#answer", "0,65")
    press(page, "Enter")
    assert "0.657" not in visible(page) + words(page, "#step-lines")
    page.click("text=Show")
    assert "0.657" in visible(page) and words(page, "#score") == "1 of 2 right"
    press(page, "Enter")
    page.keyboard.type("-0.1\n")  # −0.2 · 1 + 0.4 · 0.5 − 0.1
    assert words(page, "#score") == "2 of 3 right"


def test_on_a_phone_the_view_follows_the_step_and_a_pinch_zooms(tab, q, tmp_path):
    with tab.context.browser.new_context(**PHONE) as phone:
        page = phone.new_page()
        page.goto(tg.draw(q, "neurons").save(tmp_path / "q.html").as_uri())
        for _ in range(3):
            page.tap("#next")
            box = page.locator(".node.found").bounding_box()
            assert box["x"] >= 0 and box["x"] + box["width"] <= PHONE["viewport"]["width"]
            assert page.locator(".node.found text").first.bounding_box()["height"] >= 12
        touch, middle = phone.new_cdp_session(page), box["y"] + box["height"] / 2
        for kind, reach in [("touchStart", 40), ("touchMove", 60), ("touchMove", 80)]:
            fingers = [{"x": 190 + side * reach, "y": middle} for side in (-1, 1)]
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        pinched = page.locator(".node.found").bounding_box()
        assert pinched["width"] == pytest.approx(2 * box["width"], rel=0.03)


def test_with_scripts_blocked_the_page_says_so_and_shows_the_finished_picture(tab, q, tmp_path):
    with tab.context.browser.new_context(java_script_enabled=False) as blocked:
        page = blocked.new_page()
        page.goto(tg.draw(q, "neurons").save(tmp_path / "q.html").as_uri())
        assert "needs JavaScript" in words(page, "body") and "0.03808" in words(page, "body")
        assert page.locator("button").count() == 0


def test_the_theme_follows_the_system_until_the_reader_picks_one(show, q):
    page = show(tg.draw(q))
    page.emulate_media(color_scheme="dark")
    page.wait_for_selector("[data-theme=dark]")
    press(page, "t")
    page.wait_for_selector("[data-theme=light]")
    page.emulate_media(color_scheme="light")
