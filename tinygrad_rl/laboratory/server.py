"""Serves one session to the browsers of this machine, and to nothing else."""

import asyncio
import base64
import contextlib
import hashlib
import json
import threading
import webbrowser
from typing import Any

from tornado import httpserver, netutil, web, websocket

from tinygrad_rl.drawing.stepper.page import page_with, script_of
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.laboratory.session import Session

_ADDRESS = "127.0.0.1"
_LAST_PORT = 65535
_LONGEST_REQUEST = 4096  # bytes


class _Guarded(web.RequestHandler):
    def initialize(self, session: Session, sockets: set["_Socket"]) -> None:
        self.session, self.sockets = session, sockets

    def prepare(self) -> None:
        """Refuse another site's page, and a name that DNS has been made to point here."""
        own_origin = f"http://{self.request.host}"
        is_local = self.request.host_name in (_ADDRESS, "localhost")
        if not is_local or self.request.headers.get("Origin", own_origin) != own_origin:
            raise web.HTTPError(403)


class _Page(_Guarded):
    def get(self) -> None:
        digest = base64.b64encode(hashlib.sha256(script_of("page.js").encode()).digest()).decode()
        self.set_header(
            "Content-Security-Policy",
            f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
            "img-src data:; connect-src 'self'; frame-ancestors 'none'",
        )
        self.set_header("Cache-Control", "no-store")
        self.write(page_with([self.session.state]))


class _Socket(_Guarded, websocket.WebSocketHandler):
    def open(self, *args: str, **kwargs: str) -> None:
        self.set_nodelay(True)
        self.sockets.add(self)
        self._unsent: asyncio.Future[None] | None = None
        self._owed = False
        self._send_state()

    def on_close(self) -> None:
        self.sockets.discard(self)

    def on_message(self, message: str | bytes) -> None:
        try:
            request = json.loads(message)
        except (ValueError, RecursionError):
            request = None
        if not isinstance(request, dict):
            return self.close(1003, "Expected a JSON object.")
        before = self.session.state
        refusal = self.session.answer(request)
        if self.session.state is not before:
            for socket in list(self.sockets):
                socket._send_state()
        self._send({"id": request.get("id"), "refusal": refusal})
        return None

    def _send_state(self) -> None:
        """A tab that has stopped reading is owed the latest state, and not a pile of them."""
        self._owed = self._unsent is not None and not self._unsent.done()
        if not self._owed:
            self._unsent = self._send({"state": self.session.state})

    def _send(self, message: Any) -> "asyncio.Future[None] | None":
        with contextlib.suppress(websocket.WebSocketClosedError):
            sent = self.write_message(json.dumps(message, allow_nan=False))
            sent.add_done_callback(self._after_sending)
            return sent
        return None

    def _after_sending(self, sent: "asyncio.Future[None]") -> None:
        if not sent.cancelled() and sent.exception() is None and self._owed:
            self._send_state()


async def serve(session: Session, port: int, browser: bool) -> None:
    """Print the address, and serve until cancelled. Port 0 is any free one."""
    if port > _LAST_PORT:  # the system would take its remainder
        raise ArgumentError(f"A port is at most {_LAST_PORT}, and got {port}.")
    try:
        listeners = netutil.bind_sockets(port, _ADDRESS)
    except OSError as error:
        raise ArgumentError(
            f"Cannot listen on port {port}: {error}. Give another, or none for any free one."
        ) from None
    sockets: set[_Socket] = set()
    shared = {"session": session, "sockets": sockets}
    application = web.Application(
        [("/", _Page, shared), ("/socket", _Socket, shared)],
        websocket_max_message_size=_LONGEST_REQUEST,
        log_function=lambda handler: None,
    )
    server = httpserver.HTTPServer(application, max_body_size=_LONGEST_REQUEST)
    server.add_sockets(listeners)
    address = f"http://{_ADDRESS}:{listeners[0].getsockname()[1]}/"
    print(f"The lab is at {address} (Ctrl-C ends it)", flush=True)
    if browser:  # some browsers do not return until they are closed
        threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()
    try:
        await asyncio.Event().wait()
    finally:
        server.stop()
        for socket in list(sockets):
            socket.close()
        await server.close_all_connections()
