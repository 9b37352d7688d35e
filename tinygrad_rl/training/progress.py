"""The progress bar."""

import sys
from typing import Any


class _NoBar:
    disable = True

    def update(self, count: int) -> None: ...
    def set_postfix_str(self, text: str, refresh: bool) -> None: ...
    def close(self) -> None: ...


def progress_bar(show: bool | None, total: int, unit: str) -> Any:
    """Return a bar. By default it appears after a second, and only in a terminal or a notebook."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (is_watched if show is None else show):
        return _NoBar()
    from tqdm import tqdm

    return tqdm(total=total, unit=unit, delay=0 if show else 1)
