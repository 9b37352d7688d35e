import contextlib
import warnings

import pytest

import tinygrad_rl as tg


@pytest.fixture
def findings_of(monkeypatch):
    """Return a function that runs an example, watching each optimizer from when it is made."""

    def findings_of(main):
        runs, make = [], tg.optim.Optimizer.__init__

        def make_and_watch(self, *args, **kwargs):
            make(self, *args, **kwargs)
            runs.append(blocks.enter_context(tg.watch(self.params, self)))

        with warnings.catch_warnings(), contextlib.ExitStack() as blocks:
            warnings.filterwarnings("ignore", "tg.watch saw no backward")
            with monkeypatch.context() as patch:
                patch.setattr(tg.optim.Optimizer, "__init__", make_and_watch)
                main()
        return {finding.kind for run in runs for finding in run.findings}

    return findings_of
