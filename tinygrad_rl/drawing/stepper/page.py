"""The front end as one script, and as one HTML file that loads nothing."""

import functools
import html
import json
import re
from collections.abc import Sequence
from string import Template
from typing import Any

from tinygrad_rl.drawing.output.render import resource
from tinygrad_rl.drawing.stepper.scene import Data, scene_of, steps_of
from tinygrad_rl.drawing.views.view import GraphView

_IMPORT = re.compile(r'(?m)^import .* from "\./(.+)";\n')


def _as_json(data: Any) -> str:
    return json.dumps(data, allow_nan=False).replace("<", "\\u003c")  # a name may be </script>


@functools.cache
def script_of(entry: str) -> str:
    """Join a module of ``front`` with those that it imports, since a page must be one file.

    They then share one scope. A style sheet or a piece of HTML is imported as text.
    """
    sources: dict[str, str] = {}

    def add(name: str) -> None:
        text = resource(f"stepper/front/{name}")
        if name.endswith(".js"):
            for needed in _IMPORT.findall(text):
                add(needed)
            sources[name] = _IMPORT.sub("", text)
        else:
            sources[name] = f"const {name.partition('.')[0]} = {_as_json(text)};\n"

    add(entry)
    return "\n".join(sources.values())


def page_with(states: Sequence[Data]) -> str:
    """Return a page that shows one state, or several that were recorded. It computes no number."""
    scene = states[0]["scene"]
    return Template(resource("stepper/page.html")).substitute(
        title=html.escape(scene["title"]),
        picture=scene["svg"],
        data=_as_json(states),
        script=script_of("page.js"),
    )


def page_of(view: GraphView) -> str:
    """Return the stepper of a view."""
    return page_with([{"scene": scene_of(view) | {"steps": steps_of(view)}}])
