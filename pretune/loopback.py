"""A web application on loopback, behind a gate. Loopback is open to every user of the machine, but the secret is not.

The link that pretune prints has the secret in its query, and opening it leaves a cookie for the page's own
requests. A script sends it as a bearer token.
"""

import logging
import re
import secrets
import socket
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from werkzeug import Request, Response
from werkzeug.http import dump_cookie
from werkzeug.serving import make_server
from werkzeug.utils import redirect

from pretune.errors import InputError

_HOST = "127.0.0.1"
QUERY_KEY = "token"
_REFUSAL = (
    "This request lacks the secret. Open the whole link that pretune printed, which is new at each start. "
    "A script sends that link's token as 'Authorization: Bearer TOKEN'.\n"
)


class Login:
    """Passes on only the requests that carry its secret, whatever their path or method."""

    def __init__(self, app: WSGIApplication) -> None:
        self._app, self.secret = app, secrets.token_hex(24)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        request = Request(environ, populate_request=False)
        if self._is_secret(request.args.get(QUERY_KEY)):
            # The front page is asked for again without the secret, which so leaves the address bar.
            answer = redirect("/") if request.path == "/" else self._app
            return answer(environ, self._leaving_a_cookie(request, start_response))
        if request.authorization and self._is_secret(request.authorization.token):
            return self._app(environ, start_response)
        if self._is_secret(request.cookies.get(_cookie_name(request))) and _is_from_our_page(request):
            return self._app(environ, start_response)
        return Response(_REFUSAL, 403)(environ, start_response)

    def _is_secret(self, given: str | None) -> bool:
        return given is not None and given.isascii() and secrets.compare_digest(given, self.secret)

    def _leaving_a_cookie(self, request: Request, start_response: StartResponse) -> StartResponse:
        cookie = dump_cookie(_cookie_name(request), self.secret, httponly=True, samesite="Lax")

        def start(status: str, headers: list[tuple[str, str]], *error: Any) -> Callable[[bytes], object]:
            return start_response(status, [*headers, ("Set-Cookie", cookie)], *error)

        return start


def _cookie_name(request: Request) -> str:
    """A browser has one set of cookies for all ports. The name has the port that it sees, which a tunnel may change."""
    return "pretune-" + re.sub(r"[^a-zA-Z0-9]", "-", request.host)


def _is_from_our_page(request: Request) -> bool:
    """A page on another port would get the cookie added to its requests, and MLflow trusts every port of loopback."""
    return request.origin is None or request.origin.partition("://")[2] == request.host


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
    server = make_server(_HOST, 0, login, threaded=True, fd=listener.fileno())
    ready(f"http://{_HOST}:{server.port}/?{QUERY_KEY}={login.secret}")
    server.serve_forever()
    raise KeyboardInterrupt  # which alone ends the server, and which it swallows
