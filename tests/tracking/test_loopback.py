"""The gate before `pretune ui` and `pretune label`. The tests in a browser meet it on the real servers."""

import pytest
from werkzeug import Request, Response
from werkzeug.test import Client

from pretune.loopback import Login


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
