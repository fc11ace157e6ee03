"""A web application on loopback, behind a gate. Loopback is open to every user of the machine, but the secret is not.

The secret is the first step of every path. A browser would send a cookie to every other port of the machine too.
"""

import logging
import secrets
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from threading import Thread
from typing import Any
from weakref import WeakSet
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment
from wsgiref.util import shift_path_info

from werkzeug import Response
from werkzeug.serving import ThreadedWSGIServer
from werkzeug.utils import redirect

from pretune.errors import InputError

_HOST = "127.0.0.1"
_REFUSAL = "This request lacks the secret. Open the whole link that pretune printed, which is new at each start.\n"


class Login:
    """Passes on only the requests that carry its secret, whatever their path or method."""

    def __init__(self, app: WSGIApplication) -> None:
        self._app, self.secret = app, secrets.token_hex(16)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        _, _, path = environ["PATH_INFO"].partition("/")
        given, _, _ = path.partition("/")
        if not (given.isascii() and secrets.compare_digest(given, self.secret)):
            return Response(_REFUSAL, 403)(environ, start_response)

        def start(status: str, headers: list[tuple[str, str]], *error: Any) -> Callable[[bytes], object]:
            # So that a link which leads away does not tell where from.
            return start_response(status, [*headers, ("Referrer-Policy", "same-origin")], *error)

        shift_path_info(environ)
        answer = self._app if environ["PATH_INFO"] else redirect(f"/{self.secret}/")
        return answer(environ, start)


class _Server(ThreadedWSGIServer):
    """Waits for its requests as it closes. A thread that is inside torch as Python exits aborts the process."""

    daemon_threads = False

    def __init__(self, app: WSGIApplication, listener: socket.socket) -> None:
        self._connections = WeakSet[socket.socket]()
        super().__init__(_HOST, 0, app, fd=listener.fileno())

    def process_request(self, request: Any, client_address: Any) -> None:
        self._connections.add(request)
        super().process_request(request, client_address)

    def server_close(self) -> None:
        for connection in self._connections:  # which a browser may keep open for minutes
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        super().server_close()


def listen(wanted: int | None, usual: int) -> socket.socket:
    for port in (usual, 0) if wanted is None else (wanted,):
        try:
            return socket.create_server((_HOST, port))
        except OSError:
            continue
    raise InputError(f"Port {wanted} is taken or not allowed. Give another --port, or leave it out.")


def serve_behind_login(app: WSGIApplication, listener: socket.socket, ready: Callable[[str], None]) -> None:
    """Call `ready` with the secret link, and serve until interrupted."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # it would print every request
    login = Login(app)
    server = _Server(login, listener)
    # Not on this thread, where an interrupt could strike between accepting a request and handing it on.
    serving = Thread(target=server.serve_forever, daemon=True)
    serving.start()
    try:
        ready(f"http://{_HOST}:{server.port}/{login.secret}/")
        while serving.is_alive():
            time.sleep(1)  # which Ctrl-C ends on Windows too, unlike a join
    finally:
        server.shutdown()
        serving.join()
