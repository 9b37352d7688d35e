"""Real browsers for the tests of the stepper and the lab. Without one, its tests are skipped."""

import contextlib
import json
import os
import shutil
import subprocess
import time

import pytest

PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}


def _path_of(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]}")


@contextlib.contextmanager
def chromium():
    path = _path_of("chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=path))
        browser.close()


class FirefoxTab:
    """A tab, driven by WebDriver BiDi, since Playwright drives only its own build of Firefox."""

    def __init__(self, socket):
        self.socket = socket
        self.call("session.new", capabilities={})
        self.context = self.call("browsingContext.create", type="tab")["context"]

    def call(self, method, **params):
        self.socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        answer = json.loads(self.socket.recv())
        assert answer["type"] == "success", answer
        return answer["result"]

    def goto(self, url):
        self.call("browsingContext.navigate", context=self.context, url=url, wait="complete")

    def evaluate(self, expression):
        """Return the value of an expression, in which ``$`` finds a part of the front end."""
        source = f"(($) => {expression})((x) => app.shadowRoot.querySelector(x))"
        target = {"context": self.context}
        result = self.call("script.evaluate", expression=source, target=target, awaitPromise=True)
        assert result["type"] == "success", result
        return result["result"].get("value")

    def wait_for_text(self, selector, text):
        deadline = time.monotonic() + 60
        while text not in (found := self.evaluate(f"$({selector!r}).textContent")):
            assert time.monotonic() < deadline, (text, found)
            time.sleep(0.05)

    def _act(self, kind, actions):
        source = {"type": kind, "id": kind, "actions": actions}
        self.call("input.performActions", context=self.context, actions=[source])

    def type(self, text):
        keys = text.replace("\n", "\ue007")
        self._act("key", [{"type": x, "value": key} for key in keys for x in ("keyDown", "keyUp")])

    def click(self, selector):
        box = json.loads(self.evaluate(f"JSON.stringify($({selector!r}).getBoundingClientRect())"))
        middle = {"x": int(box["x"] + box["width"] / 2), "y": int(box["y"] + box["height"] / 2)}
        presses = [{"type": x, "button": 0} for x in ("pointerDown", "pointerUp")]
        self._act("pointer", [{"type": "pointerMove", **middle}, *presses])


@contextlib.contextmanager
def firefox(profile):
    websocket = pytest.importorskip("websocket")
    # Firefox must not look up its maker's hosts.
    (profile / "user.js").write_text('user_pref("network.dns.disabled", true);')
    options = ["--headless", "--no-remote", "--remote-debugging-port=0", "--profile", profile]
    command, note = (
        [_path_of("firefox", "firefox-esr"), *options],
        profile / "WebDriverBiDiServer.json",
    )
    with subprocess.Popen(command, env=os.environ | {"HOME": str(profile)}) as process:
        try:
            while not (note.exists() and note.read_text()):
                assert process.poll() is None
                time.sleep(0.1)
            address = "ws://{ws_host}:{ws_port}/session".format(**json.loads(note.read_text()))
            socket = websocket.create_connection(address, timeout=90, suppress_origin=True)
            with contextlib.closing(socket):
                yield FirefoxTab(socket)
        finally:
            process.terminate()


def words(page, selector):
    return " ".join(page.inner_text(selector).split())


def visible(page):
    """Return the text that can be seen in the picture."""
    return page.eval_on_selector_all(
        "#stage text",
        "all => all.filter(t => getComputedStyle(t).visibility == 'visible')"
        ".map(t => t.textContent).join('')",
    )
