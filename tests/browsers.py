"""Real browsers for the tests of the stepper and the lab. Without one, its tests are skipped."""

import contextlib
import shutil

import pytest

PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}


@contextlib.contextmanager
def launched(name):
    path = shutil.which(name) or shutil.which(f"{name}-esr")
    if path is None:
        pytest.skip(f"needs {name} on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        # That channel drives an ordinary Firefox, and not Playwright's patched one.
        options = {"channel": "moz-firefox"} if name == "firefox" else {}
        with contextlib.closing(
            playwright[name].launch(executable_path=path, **options)
        ) as browser:
            yield browser


def words(page, selector):
    return " ".join(page.inner_text(selector).split())


def visible(page):
    """Return the text that can be seen in the picture."""
    return page.eval_on_selector_all(
        "#stage text",
        "all => all.filter(t => getComputedStyle(t).visibility == 'visible')"
        ".map(t => t.textContent).join('')",
    )
