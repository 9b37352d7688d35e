"""Shows one session in a notebook."""

from typing import Any

import anywidget
import traitlets

from tinygrad_rl.drawing.stepper.page import script_of
from tinygrad_rl.laboratory.session import Session


class LabWidget(anywidget.AnyWidget):
    """The state is a trait, so every view of the widget has it, also after a reload."""

    _esm = script_of("widget.js")
    state = traitlets.Dict().tag(sync=True)

    def __init__(self, session: Session) -> None:
        super().__init__(state=session.state)
        self._session = session
        self.on_msg(self._answer)

    def _answer(self, widget: Any, request: dict[str, Any], buffers: Any) -> None:
        refusal = self._session.answer(request)
        self.state = self._session.state
        self.send({"id": request.get("id"), "refusal": refusal})
