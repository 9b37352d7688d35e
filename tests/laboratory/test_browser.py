"""The lab in real browsers. What they show is compared with the library's own numbers."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import tinygrad_rl as tg
from tests.browsers import chromium, firefox, visible, words
from tinygrad_rl import nn, optim
from tinygrad_rl.typesetting.labels import number

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)

NETWORK = """
import numpy as np, tinygrad_rl as tg
net = tg.nn.MLP([2, 3, 1], "tanh", dtype=np.float64, rng=0)
tg.lab(lambda: net([1.0, 0.5])[0].named("Q"), highlight="w_111", browser=False)
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def tabs(browser):
    """Open pages. None may raise an error."""
    context, errors = browser.new_context(viewport={"width": 1366, "height": 900}), []

    def open_page(address):
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address)
        return page

    yield open_page
    context.close()
    assert errors == []


def enter(page, selector, text):
    page.fill(selector, "")
    page.type(selector, f"{text}\n")


def shows_the_library(page, net, name="w_111"):
    q = net([1.0, 0.5])[0].named("Q")
    slope = number(tg.explain(q, name).value)
    expect(page.locator("#derivation-text")).to_contain_text(f"backprop {slope} ✓")
    assert f"= {number(q.item())}" in visible(page) and f"= {slope}" in visible(page)
    if name == "w_111":
        expect(page.locator("#step-lines")).to_contain_text(f"= {slope}")


def edit_apply_and_undo(page):
    """Work the lab of NETWORK, and return a network with the weights that it then has."""
    net = nn.MLP([2, 3, 1], "tanh", dtype=np.float64, rng=0)
    shows_the_library(page, net)
    enter(page, "#value", "1.25")
    edited = net.layers[0].weight.data.copy()
    edited[0, 0] = 1.25
    net.layers[0].weight.assign(edited)
    shows_the_library(page, net)

    enter(page, "#lr", "fast")
    expect(page.locator("#settings .refusal")).to_contain_text("Expected a finite number")
    enter(page, "#lr", "0.25")
    expect(page.locator(".refusal")).to_have_count(0)

    before = net.state_dict()
    optim.SGD(net.parameters(), lr=0.25).minimize(net([1.0, 0.5])[0])
    page.keyboard.press("Escape")
    page.keyboard.press("u")
    shows_the_library(page, net)
    page.click("#undo")
    net.load_state_dict(before)
    shows_the_library(page, net)
    return net


def test_a_function_is_edited_and_no_reload_or_second_tab_loses_that(served, tabs):
    with served("-c", NETWORK) as address:
        page = tabs(address)
        net = edit_apply_and_undo(page)
        page.click("#previous")
        step = words(page, "#counter")
        page.reload()
        expect(page.locator("#counter")).to_have_text(step)
        expect(page.locator("#value")).to_have_value("1.25")
        page.click("#last")

        second = tabs(address)
        shows_the_library(second, net)
        enter(second, "#find", "w_9")
        expect(second.locator("#finder .refusal")).to_contain_text("Nothing in this graph")
        enter(second, "#find", "w231")
        shows_the_library(page, net, "w_231")
        second.click("text=Matrices")
        expect(page.locator("#views [aria-pressed=true]")).to_have_text("Matrices")
    expect(page.locator("#notice")).to_contain_text("connection is lost")


def test_quick_keys_on_the_slider_all_count_and_practice_outlasts_a_reload(served, tabs):
    square = "w = tg.Parameter(0.0, name='w'); tg.lab(lambda: (w + 1) ** 2, browser=False)"
    with served("-c", f"import tinygrad_rl as tg; {square}") as address:
        page = tabs(address)
        page.focus("#dial")
        for _ in range(10):  # each is a hundredth of the way from −2 to 2
            page.keyboard.press("ArrowRight")
        expect(page.locator("#value")).to_have_value("0.4")
        expect(page.locator("#derivation-text")).to_contain_text("backprop 2.8 ✓")
        page.click("#practice")
        enter(page, "#answer", "1.4")
        page.click("#next")
        page.reload()
        expect(page.locator("#score")).to_have_text("1 of 1 right")
        expect(page.locator("#answer")).to_be_visible()
        assert "1.96" not in words(page, "#step") + visible(page)


def test_a_run_goes_on_after_a_lost_connection_and_can_be_gone_back_into(served, tabs):
    with served("-m", "tinygrad_rl", "lab", "--no-browser") as address:
        page = tabs("about:blank")
        page.add_init_script(
            "window.WebSocket = class extends WebSocket {"
            "  constructor(url) { super(url); window.socket = this; } }"
        )
        page.goto(address)
        page.keyboard.press("r")
        expect(page.locator("#updates")).to_have_value(re.compile(r"\d{3}"))
        page.evaluate("socket.close()")
        expect(page.locator("#notice")).to_contain_text("connection is lost")
        reached = page.input_value("#updates")
        expect(page.locator("#updates")).not_to_have_value(reached)
        assert int(page.input_value("#updates")) > int(reached) and page.is_hidden("#notice")

        enter(page, "#updates", "77")
        expect(page.locator("#run")).to_have_text("Run")
        lab = tg.lab(show=False)
        lab.session.timeline.go_to(77)
        assert f"− {number(lab.output.item())}" in words(page, "#cards").replace("(", "")
        values = lab.session.experiment.values(np.array([-1.5, 1], np.float32))
        shown = page.locator(".cell >> nth=0").locator("text").all_text_contents()
        assert [float(x.replace("−", "-")) for x in shown] == pytest.approx(values, abs=0.0051)


def test_a_saved_run_plays_offline(tabs, tmp_path):
    w = tg.Parameter(4.0, name="w")
    saved = tg.lab(lambda: w * w, lr=0.25, show=False).save(tmp_path / "run.html", updates=2)
    page, requests = tabs("about:blank"), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(saved.as_uri())
    assert "backprop 8 ✓" in words(page, "#derivation-text") and page.is_disabled("#lr")
    page.click("text=Later")
    expect(page.locator("#derivation-text")).to_contain_text("backprop 4 ✓")
    page.click("text=Play")
    expect(page.locator("#derivation-text")).to_contain_text("backprop 2 ✓")
    assert set(requests) <= {saved.as_uri()}


def test_the_lab_works_in_firefox(served, tmp_path):
    net = nn.MLP([2, 3, 1], "tanh", dtype=np.float64, rng=0)

    def follows(name):
        slope = number(tg.explain(net([1.0, 0.5])[0], name).value)
        tab.wait_for_text("#derivation-text", f"backprop {slope} ✓")
        tab.wait_for_text("#stage", f"= {number(net([1.0, 0.5]).item())}")

    with served("-c", NETWORK) as address, firefox(tmp_path) as tab:
        tab.goto(address)
        tab.evaluate("$('#value').select()")
        tab.evaluate("$('#value').focus()")
        tab.type("1.25\n")
        net.layers[0].weight.assign(
            np.where([[1, 0, 0], [0, 0, 0]], 1.25, net.layers[0].weight.data)
        )
        follows("w_111")
        tab.click("#apply")
        optim.SGD(net.parameters(), lr=0.1).minimize(net([1.0, 0.5])[0])
        follows("w_111")
        tab.click("#n3")  # the second hidden neuron, whose box holds its bias
        follows("b_12")
        tab.type(f"p{net.layers[0]([1.0, 0.5]).data[0]:.3f}\n")
        tab.wait_for_text("#score", "1 of 1 right")


@contextlib.contextmanager
def jupyterlab(folder):
    """Start JupyterLab on loopback, with settings of its own, and give a notebook's address."""
    pytest.importorskip("jupyterlab")
    cell = {"cell_type": "code", "source": NETWORK, "metadata": {}, "outputs": []}
    notebook = {
        "cells": [cell | {"execution_count": None}],
        "metadata": {"kernelspec": {"name": "python3", "display_name": "Python"}},
        "nbformat": 4,
        "nbformat_minor": 4,
    }
    (folder / "lab.ipynb").write_text(json.dumps(notebook))
    settings = folder / "lab" / "user-settings" / "@jupyterlab" / "apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    homes = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    variables = dict.fromkeys(homes, str(folder)) | {
        "PYTHONPATH": str(Path(tg.__file__).parents[1])
    }
    options = [
        *["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"],
        *["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"],
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=folder, env=os.environ | variables) as server:
        try:
            while not (started := list(folder.glob("jpserver-*-open.html"))):
                assert server.poll() is None
                time.sleep(0.1)
            info = json.loads(Path(str(started[0]).replace("-open.html", ".json")).read_text())
            yield f"{info['url']}doc/tree/lab.ipynb?token={info['token']}"
        finally:
            server.terminate()


def test_the_widget_works_in_jupyterlab(browser, tmp_path):
    with jupyterlab(tmp_path) as address, browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(90_000)
        page.goto(address)
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'"
        )
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => {})")
        edit_apply_and_undo(page)
        # The keys went to the lab, and not to the notebook's shortcuts.
        assert page.locator(".jp-MarkdownCell, .jp-RawCell").count() == 0
