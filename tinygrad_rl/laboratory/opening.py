"""``tg.lab``, and the lab that it returns."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from tinygrad_rl.arguments import whole
from tinygrad_rl.core import Tensor
from tinygrad_rl.drawing.stepper.page import page_with
from tinygrad_rl.errors import ArgumentError, MissingExtraError, UnsupportedError, install_advice
from tinygrad_rl.laboratory.experiment import Experiment, LabSettings
from tinygrad_rl.laboratory.function import FunctionExperiment
from tinygrad_rl.laboratory.session import Session
from tinygrad_rl.nn import Module
from tinygrad_rl.rl.agent import Agent

#: How many updates of a run a saved page shows.
SAVED_STATES = 12


class Lab:
    """An open lab. It shows itself in a notebook, and ``serve`` shows it in a browser."""

    def __init__(self, session: Session) -> None:
        self.session = session

    @property
    def output(self) -> Tensor:
        """The tensor in the picture as it is now, for ``explain`` and ``draw``."""
        return self.session.experiment.output()

    def serve(self, port: int = 0, *, browser: bool = True) -> None:
        """Print the lab's address on this machine, and serve it until Ctrl-C."""
        from tinygrad_rl.laboratory.server import serve

        if _in_notebook():  # whose own event loop is running
            raise UnsupportedError("In a notebook the lab is a widget. End a cell with it.")
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(serve(self.session, whole("port", port, 0), browser))

    def save(self, path: str | os.PathLike[str], updates: int | None = None) -> Path:
        """Write the run so far as one offline page, or a run of so many ``updates``."""
        file = Path(path).expanduser()
        if file.suffix.lower() not in (".html", ".htm"):
            raise ArgumentError(f"A run is saved as a web page. End {file.name!r} with .html.")
        updates = None if updates is None else whole("updates", updates, 0)
        page = page_with(self.session.recording(updates, SAVED_STATES))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(page, "utf-8")
        return file

    @functools.cached_property
    def widget(self) -> Any:
        """The lab as a notebook widget."""
        try:
            from tinygrad_rl.laboratory.widget import LabWidget
        except ModuleNotFoundError:
            raise MissingExtraError(install_advice("The lab in a notebook", "lab")) from None
        return LabWidget(self.session)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self.widget._repr_mimebundle_(**options) if _in_notebook() else None

    def __repr__(self) -> str:
        return f"<Lab after {self.session.experiment.updates:,} updates>"


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def _experiment(subject: Any, given: dict[str, float]) -> Experiment:
    if subject is None or isinstance(subject, Agent):
        from tinygrad_rl.laboratory.learning import AgentExperiment, new_agent, settings_of

        agent = subject or new_agent()
        return AgentExperiment(agent, dataclasses.replace(settings_of(agent), **given))  # type: ignore[arg-type]
    if not callable(subject) or isinstance(subject, Module):
        raise ArgumentError(
            f"lab needs a function of no arguments or an agent, and got {type(subject).__name__}. "
            "It computes again after each change, so write tg.lab(lambda: net(x)[0])."
        )
    return FunctionExperiment(subject, LabSettings(**given))  # type: ignore[arg-type]


def lab(
    subject: Any = None,
    view: str | None = None,
    highlight: str | None = None,
    *,
    lr: float | None = None,
    momentum: float | None = None,
    notation: Any = "yang-ying",
    show: bool = True,
    port: int = 0,
    browser: bool = True,
) -> Lab:
    """Open the lab on a copy of a function that returns one number, or of an agent.

    With no subject, a new agent learns a gridworld. In a notebook the result is a widget.
    Elsewhere the lab opens in a browser and this call returns at Ctrl-C, unless ``show=False``.

    >>> from tinygrad_rl import Parameter
    >>> w = Parameter(3.0, name="w")
    >>> lab(lambda: w * w, show=False).output.item()
    9.0
    """
    given = {name: x for name, x in {"lr": lr, "momentum": momentum}.items() if x is not None}
    with np.errstate(all="ignore"):
        opened = Lab(Session(_experiment(subject, given), view, highlight, notation))
    if show and _in_notebook():
        opened.widget  # noqa: B018  (a missing extra is reported at the call)
    elif show:
        opened.serve(port, browser=browser)
    return opened
