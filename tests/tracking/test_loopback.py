"""The gate before `pretune ui`. `test_browser.py` meets it on the real server."""

import pytest
from werkzeug import Response
from werkzeug.test import Client

from pretune.loopback import Login

HERE = "http://127.0.0.1:5000"


@pytest.fixture
def login():
    return Login(Response("inside"))


def status(login, path="/api", at=HERE, **headers):
    return Client(login, use_cookies=False).post(path, base_url=at, headers=headers).status_code


def test_only_this_starts_secret_opens_it(login):
    assert status(login, f"/api?token={login.secret}") == status(login, Authorization=f"Bearer {login.secret}") == 200
    for wrong in ("", "é", login.secret[:-1], f"{login.secret}0", Login(None).secret):
        assert status(login, f"/?token={wrong}") == 403
        assert status(login, Authorization=f"Bearer {wrong}") == 403
        assert status(login, Cookie=f"pretune-127-0-0-1-5000={wrong}") == 403


def test_the_cookie_is_for_one_port_and_for_that_ports_own_pages(login):
    given = Client(login).get(f"/?token={login.secret}", base_url=HERE).headers["Set-Cookie"]
    cookie, *attributes = given.split("; ")
    assert (cookie, attributes) == (f"pretune-127-0-0-1-5000={login.secret}", ["HttpOnly", "Path=/", "SameSite=Lax"])
    assert status(login, Cookie=cookie) == status(login, Cookie=cookie, Origin=HERE) == 200
    assert [status(login, Cookie=cookie, Origin=origin) for origin in ("http://127.0.0.1:6000", "null")] == [403, 403]
    assert status(login, at="http://127.0.0.1:5001", Cookie=cookie) == 403


def test_a_refusal_gives_nothing_away(login):
    refusal = Client(login).get("/")
    assert "Open the whole link" in refusal.text
    assert login.secret not in refusal.text + str(refusal.headers)
