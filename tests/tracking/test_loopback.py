"""The gate before `pretune ui` and `pretune label`. The tests in a browser meet it on the real servers."""

import signal
import socket
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from processes import Program
from werkzeug import Request, Response
from werkzeug.test import Client

from pretune.loopback import Login

# It ends only once the server has hung up, and then takes a while longer.
SLOW_SERVER = """
import time
from pretune.loopback import listen, serve_behind_login

def app(environ, start_response):
    print("Began", flush=True)
    environ["wsgi.input"].read(1)
    time.sleep(0.5)
    print("Ended", flush=True)
    start_response("200 OK", [])
    return []

try:
    serve_behind_login(app, listen(None, 0), lambda link: print(link, flush=True))
except KeyboardInterrupt:
    print("Stopped")
"""


@pytest.fixture
def login():
    return Login(Request.application(lambda request: Response(request.path)))


def test_only_this_starts_secret_opens_it_and_the_application_gets_the_rest_of_the_path(login):
    client = Client(login)
    assert client.post(f"/{login.secret}/api/runs").text == "/api/runs"
    assert client.get(f"/{login.secret}", follow_redirects=True).text == "/"
    for wrong in ("", "é", "..", login.secret[:-1], f"{login.secret}0", Login(None).secret):
        assert client.get(f"/{wrong}/api").status_code == 403


def test_the_secret_goes_into_no_cookie_and_to_no_other_site(login):
    headers = Client(login).get(f"/{login.secret}/").headers
    assert ("Set-Cookie" in headers, headers["Referrer-Policy"]) == (False, "same-origin")


def test_a_refusal_gives_nothing_away(login):
    refusal = Client(login).get("/")
    assert "Open the whole link" in refusal.text
    assert login.secret not in refusal.text + str(refusal.headers)


def test_an_interrupt_waits_for_the_work_of_a_request_and_not_for_an_idle_browser(tmp_path):
    with Program([sys.executable, "-c", SLOW_SERVER], tmp_path / "server.log") as server:
        link = urlsplit(server.awaits(lambda: server.stdout.endswith("\n")).stdout.strip())
        with socket.create_connection((link.hostname, link.port)):
            busy = HTTPConnection(link.netloc)
            busy.request("GET", link.path)
            server.awaits(lambda: "Began" in server.stdout).process.send_signal(signal.SIGINT)
            server.ends(0, within=60)
            busy.close()
    assert (server.stdout.split()[1:], server.stderr) == (["Began", "Ended", "Stopped"], "")
