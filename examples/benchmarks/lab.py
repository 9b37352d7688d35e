"""The lab as its user meets it: a server, and Chromium on the same core."""

import contextlib
import re
import shutil
import statistics
import subprocess
import sys
import time

import psutil

from examples.benchmarks.harness import Row

WIDE_NETWORK = """
import tinygrad_rl as tg
net = tg.nn.MLP([4, 64, 64, 2], "tanh", rng=0)
tg.lab(lambda: net([0.1, 0.2, 0.3, 0.4])[0].named("Q"), browser=False)
"""
#: The milliseconds until the picture is painted, and until the derivation is.
TIME_AN_EDIT = """(field, text) => {
  const start = performance.now();
  const painted = (id) => new Promise((done) => {
    const stop = () => setTimeout(() => done(performance.now() - start));
    const watcher = new MutationObserver(() => (watcher.disconnect(), requestAnimationFrame(stop)));
    watcher.observe(field.getRootNode().getElementById(id), { childList: true });
  });
  const times = Promise.all(["stage", "derivation-text"].map(painted));
  field.value = text;
  field.dispatchEvent(new Event("change"));
  return times;
}"""
#: Whether each cell's arrow, as a turn from "up", begins a shortest way to the goal.
IS_LEARNED = """(world) => {
  const best = [[90], [90], [90], [0], [0], [0, 90], [90], [0], [270]];
  const turns = [...world.querySelectorAll(".policy")].map((x) => x.transform.baseVal[0].angle);
  return turns.every((turn, k) => best[k].includes(turn));
}"""
SEEDS, LONG_RUN = 5, 200_000


@contextlib.contextmanager
def opened(browser, *arguments):
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            with browser.new_context(viewport={"width": 1366, "height": 768}) as context:
                page = context.new_page()
                page.set_default_timeout(600_000)
                page.goto(re.search(r"http\S+", server.stdout.readline())[0])
                yield page, psutil.Process(server.pid)
        finally:
            server.terminate()


def gridworld(browser, seed):
    return opened(browser, "-m", "tinygrad_rl", "lab", "--no-browser", "--seed", str(seed))


def edit(browser):
    with opened(browser, "-c", WIDE_NETWORK) as (page, _):
        times = [page.eval_on_selector("#value", TIME_AN_EDIT, str(k / 20)) for k in range(21)]
    works = "From an edit to its picture and numbers, 4-64-64-2", "To its derivation and steps too"
    return [
        Row(work, statistics.median(x) / 1000, note=f"the slowest of 21: {max(x):.0f} ms")
        for work, x in zip(works, zip(*times, strict=True), strict=True)
    ]


def learning(browser):
    times = []
    for seed in range(SEEDS):
        with gridworld(browser, seed) as (page, _):
            start = time.perf_counter()
            page.click("#run")
            world = page.locator("#world").element_handle()
            page.wait_for_function(IS_LEARNED, arg=world, polling=100)
            times.append(time.perf_counter() - start)
    note = f"the slowest of {SEEDS} seeds: {max(times):.1f} s"
    return Row("From Run to the best action in every cell", statistics.median(times), note=note)


def long_run(browser):
    with gridworld(browser, 0) as (page, server):
        start, sizes = time.perf_counter(), []
        page.click("#run")
        for updates in (LONG_RUN // 10, LONG_RUN):
            field = page.locator("#updates").element_handle()
            page.wait_for_function(f"field => field.value >= {updates}", arg=field, polling=200)
            sizes.append(server.memory_info().rss / 2**20)
        note = "Python holds {:.1f} MB after a tenth of it, and {:.1f} MB at the end".format(*sizes)
        return Row(f"A run of {LONG_RUN:,} updates", time.perf_counter() - start, note=note)


def rows():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        return [*edit(browser), learning(browser), long_run(browser)]
