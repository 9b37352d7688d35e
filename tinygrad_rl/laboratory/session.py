"""All the state of one lab, and the answer to each request of the front end."""

import dataclasses
import itertools
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_rl.core.graph import nodes_of
from tinygrad_rl.derivation import ElementGraph
from tinygrad_rl.derivation.notation import notation_of
from tinygrad_rl.derivation.quantities import Element
from tinygrad_rl.drawing.stepper.scene import Data
from tinygrad_rl.errors import ArgumentError, DivergenceError, TinygradError, UnknownNameError
from tinygrad_rl.laboratory.experiment import LABELS, Experiment, typed_number
from tinygrad_rl.laboratory.looks import VIEWS, LiveScene, Look, exactly, first_weight
from tinygrad_rl.laboratory.timeline import Timeline
from tinygrad_rl.typesetting.labels import number

MOST_UNDOS = 100
#: In a run, the seconds of learning between two answers, and between two pictures.
_TICK, _PICTURE_EVERY = 0.1, 1.0


def _went(label: str, old: float, new: float) -> str:
    if number(new) == number(old):
        return f"{label} changed by {number(new - old)}"
    return f"{label} went from {number(old)} to {number(new)}"


class Session:
    """A request is plain data: what to ``do``, and perhaps a ``name`` and a typed ``text``.

    No thread learns in the background. While a run is on, the front end asks for one tick after
    another, which works alike behind a server and in any notebook.
    """

    @np.errstate(all="ignore")
    def __init__(self, experiment: Experiment, view: str | None, highlight: Any, notation: Any):
        self.experiment, self._notation = experiment, notation_of(notation)
        self.timeline = Timeline(experiment)
        self._undos: deque[tuple[Any, Timeline]] = deque(maxlen=MOST_UNDOS)
        self._running, self._notice, self._change = False, "", ""
        self._scene_ids, self._drawn_at = itertools.count(time.time_ns()), 0.0
        self._scene: Data = {}
        self._opening = self._moment()
        graph = self._graph()
        layered = any(quantity.role == "w" for quantity in graph.quantities.values())
        first = weight.name if (weight := first_weight(graph)) else None
        self._look = Look(view or ("neurons" if layered else "ops"), first)
        if highlight is not None:
            self._see(chosen=LiveScene(experiment, graph, self._look, None).find(highlight))
        self._draw()
        #: What the front end shows.
        self.state = self._state()

    def _graph(self) -> ElementGraph:
        """Return the present graph, with a name for all that a view may offer."""
        root = self.experiment.output()
        leaves = [node for node in nodes_of(root) if node.op is None]
        return ElementGraph(root, notation=self._notation, keep=leaves)

    @np.errstate(all="ignore")
    def answer(self, request: Data) -> str | None:
        """Do what is asked and renew ``state``, or return why not and change nothing."""
        before, moment = vars(self) | {"_undos": self._undos.copy()}, self._moment()
        try:
            self._do(request)
            if request["do"] != "steps" and (request["do"] != "tick" or self._picture_is_due):
                self._draw(steps_later=request["do"] == "edit" and not self._running)
            self.state = self._state()
        except Exception as error:  # the user's function may raise anything, on a new value
            vars(self).update(before)
            self._return_to(moment)
            message = str(error) if isinstance(error, TinygradError) else repr(error)
            if request.get("do") == "tick":
                self._running, self._notice = False, f"The run is paused. {message}"
                self.state = self._state()
            return message
        return None

    @property
    def _picture_is_due(self) -> bool:
        return not self._running or time.monotonic() - self._drawn_at > _PICTURE_EVERY

    def _do(self, request: Data) -> None:
        action, name, text = (request.get(key) or "" for key in ("do", "name", "text"))
        if not all(isinstance(x, str) for x in (action, name, text)):
            raise ArgumentError("A request holds text alone.")
        actions: dict[str, Callable[[], None]] = {
            "edit": lambda: self._edit(name, text, dragging=bool(request.get("dragging"))),
            "set": lambda: self._set(name, text),
            "apply": self._apply,
            "run": self._run,
            "tick": self._tick,
            "pause": self._pause,
            "go": lambda: self._go(text),
            "undo": self._undo,
            "reset": self._reset,
            "choose": lambda: self._see(chosen=self._graph().find(name).name if name else None),
            "find": lambda: self._see(chosen=self._live.find(name) if name else None),
            "steps": self._add_steps,
            "view": lambda: self._see(view=name, opened=()),
            "unfold": lambda: self._unfold(name),
            "fold": lambda: self._see(opened=self._look.opened[:-1]),
        }
        if action not in actions:
            raise ArgumentError(f"The lab cannot do {action!r:.40}.")
        actions[action]()

    # Changes to the experiment

    def _moment(self) -> tuple[Any, Timeline]:
        return self.experiment.snapshot(), self.timeline.copy()

    def _return_to(self, moment: tuple[Any, Timeline]) -> None:
        self.experiment.restore(moment[0])
        self.timeline = moment[1].copy()

    def _begin_change(self) -> None:
        self._undos.append(self._moment())
        self._notice = self._change = ""

    def _edit(self, name: str, text: str, dragging: bool) -> None:
        graph = self._graph()
        element, value = graph.find(name), typed_number(text)
        node, array = element.quantity.node, np.array(element.quantity.value)
        label = self._live.label(element)
        if not self.experiment.can_edit(node):
            raise ArgumentError(f"{label} follows from other values, and cannot be set.")
        array[element.index] = value
        if not np.isfinite(array[element.index]):
            raise ArgumentError(f"{text} is too large for {array.dtype}.")
        if not dragging:
            self._begin_change()
        self.experiment.assign(node, array[()])
        self.timeline.note_change()
        self._change = f"{_went(label, element.value, value)}, and {self._output_went(graph)}."

    def _output_went(self, before: ElementGraph) -> str:
        return _went(self._live.output_label, before.output.value, self.experiment.output().item())

    def _set(self, name: str, text: str) -> None:
        if name not in self.experiment.adjustable:
            raise ArgumentError(f"There is no setting {name!r:.40}.")
        value: Any = text == "true" if name == "stop_gradient" else typed_number(text)
        settings = dataclasses.replace(self.experiment.settings, **{name: value})
        self._begin_change()
        self.experiment.adjust(settings)
        self.timeline.note_change()

    def _advance(self) -> None:
        try:
            self.timeline.advance()
        except DivergenceError as error:
            self._running, self._notice = False, str(error)

    def _apply(self) -> None:
        self._begin_change()
        self._running, graph, updated = False, self._graph(), self.experiment.updated()
        self._advance()
        if self._notice:
            return
        changes = [] if self.state["lab"]["world"] else [self._output_went(graph)]
        if (chosen := self._chosen(graph)) and (node := chosen.quantity.node) in updated:
            new = float(updated[node][chosen.index])
            changes.append(_went(self._live.label(chosen), chosen.value, new))
        self._change = f"Update {self.experiment.updates:,}: {', and '.join(changes) or 'done'}."

    def _run(self) -> None:
        self._begin_change()
        self._running = True

    def _tick(self) -> None:
        end = time.monotonic() + _TICK
        with self.experiment.watching():
            while self._running and time.monotonic() < end:
                self._advance()

    def _pause(self) -> None:
        self._running = False

    def _go(self, text: str) -> None:
        digits, furthest = text.strip().replace(",", ""), self.timeline.furthest
        if not digits.isdecimal() or float(digits) > furthest:
            raise ArgumentError(f"Expected an update from 0 to {furthest:,}, and got {text!r:.40}.")
        self._running, self._notice, self._change = False, "", ""
        self.timeline.go_to(int(digits))

    def _undo(self) -> None:
        if self._undos:
            self._return_to(self._undos.pop())
            self._running, self._notice, self._change = False, "", "The last change is undone."

    def _reset(self) -> None:
        self._begin_change()
        self._running = False
        self._return_to(self._opening)

    # What is shown

    def _see(self, **changes: Any) -> None:
        self._look = dataclasses.replace(self._look, **changes)

    def _unfold(self, name: str) -> None:
        folds = list(self._scene["folds"].values())
        if name and name not in folds:
            raise ArgumentError(f"The picture has no fold {name!r:.40}.")
        self._see(opened=(*self._look.opened, *([name] if name else folds[:1])))

    def _chosen(self, graph: ElementGraph) -> Element | None:
        try:
            return graph.find(self._look.chosen) if self._look.chosen else None
        except UnknownNameError:  # the function has taken another branch
            return None

    def _draw(self, *, derive_all: bool = False, steps_later: bool = False) -> None:
        """An edit shows sooner if its steps and its derivation's text are asked for afterwards."""
        chosen = self._chosen(graph := self._graph())
        self._live = LiveScene(self.experiment, graph, self._look, chosen)
        scene, old_steps = self._live.picture(derive_all), self._scene.get("steps")
        self._scene = scene | {"id": str(next(self._scene_ids)), "steps": old_steps, "stale": True}
        if not steps_later:
            self._add_steps()
        self._findings = [finding.message for finding in self.experiment.findings()]
        self._lag = f"The picture is of update {self.experiment.updates + 1:,}."
        self._drawn_at = time.monotonic()

    def _add_steps(self) -> None:
        if self._scene["stale"]:
            self._scene = self._scene | self._live.workings(self._scene) | {"stale": False}

    def _state(self) -> Data:
        settings = dataclasses.asdict(self.experiment.settings)
        typed = {k: x if isinstance(x, bool) else exactly(x) for k, x in settings.items()}
        lab = {
            "running": self._running,
            "notice": self._notice,
            "change": self._lag if self._running else self._change,
            "canUndo": bool(self._undos),
            "canFold": bool(self._look.opened),
            "view": self._look.view,
            "views": [{"name": name, "label": label} for name, label in VIEWS.items()],
            "settings": [
                {"name": name, "label": LABELS[name].format(self._notation), "value": typed[name]}
                for name in self.experiment.adjustable
            ],
            "findings": self._findings,
            "timeline": self.timeline.shown(),
            "world": self.experiment.world(),
        }
        return {"live": True, "scene": self._scene, "lab": lab}

    @np.errstate(all="ignore")
    def recording(self, updates: int | None, most: int) -> list[Data]:
        """Return some states of the run so far, or of a run of so many updates. Nothing changes."""
        before, moment = dict(vars(self)), self._moment()
        try:
            if updates is None:
                updates = self.timeline.furthest or self.experiment.recorded_updates
            self._go(str(min(updates, self.timeline.furthest)))
            while self.experiment.updates < updates and not self._notice:
                self._advance()
            last, ending, states = self.experiment.updates, self._notice, []
            # Most changes early on, so later updates are kept ever more rarely.
            spread = np.linspace(0, 1, most) ** 5 * max(last - most + 1, 0) + np.arange(most)
            for update in sorted({min(round(x), last) for x in spread}):
                self._go(str(update))
                self._change = "A recorded run. It shows some of its updates."
                self._notice = ending if update == last else ""
                self._draw(derive_all=True)
                states.append(self._state() | {"live": False})
            return states
        finally:
            vars(self).update(before)
            self._return_to(moment)
