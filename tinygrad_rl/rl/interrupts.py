"""Letting Ctrl-C wait until no update is half done."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def deferred_interrupt(on_press: Callable[[], object] = lambda: None) -> Iterator[threading.Event]:
    """Turn Ctrl-C into an event, and raise it on leaving. A second Ctrl-C does not wait."""
    pressed = threading.Event()
    in_charge = threading.current_thread() is threading.main_thread()
    if not in_charge or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield pressed
        return

    def note(*_: object) -> None:
        pressed.set()
        on_press()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if pressed.is_set():
        raise KeyboardInterrupt
