"""The page's server. It knows the images by their numbers, so no request can name a file."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from flask import Flask, Response, abort, jsonify, request, send_file
from pydantic import TypeAdapter, ValidationError

from pretune.data.thumbnails import thumbnail
from pretune.errors import InputError
from pretune.labelling.session import Card, Reply, Session
from pretune.labelling.suggestion import SCREEN

USUAL_PORT = 5050

_SIDE = 1024  # enough for an enlarged image
_FILES = {
    "": ("page.html", "text/html"),
    "page.css": ("page.css", "text/css"),
    "page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    # The user's images stay out of the browser's cache.
    "Cache-Control": "no-store",
}
_REPLIES = TypeAdapter(list[Reply])


def page_of(session: Session) -> Flask:
    app = Flask(__name__, static_folder=None)
    views: dict[str, Callable[[], list[Card]]] = {
        "label": lambda: session.screen(SCREEN),
        "random": lambda: session.screen(SCREEN, only_random=True),
        "review": lambda: session.review(SCREEN),
    }

    @app.get("/")
    @app.get("/<name>")
    def own_file(name: str = "") -> Response:
        file, kind = _FILES.get(name) or abort(404)
        return send_file(Path(__file__).with_name(file), kind)

    @app.get("/status")
    def status() -> Response:
        return jsonify(session.status())

    @app.get("/screen")
    def screen() -> Response:
        before = session.status()  # so that the page sees any wave that comes meanwhile as news
        cards = (views.get(request.args.get("view", "")) or abort(404))()
        return jsonify(cards=[*map(asdict, cards)], status=before)

    @app.post("/answers")
    def answers() -> Response:
        session.reply(_REPLIES.validate_python(request.get_json()))
        return status()

    @app.get("/accuracy")
    def accuracy() -> Response:
        return jsonify(session.accuracy())

    @app.get("/images/<int:number>")
    def image(number: int) -> Response:
        images, pixels = session.encoding.images, session.encoding.reader.pixels
        content, kind = (number < len(images) and thumbnail(images[number], pixels, _SIDE)) or abort(404)
        return Response(content, mimetype=f"image/{kind}")

    @app.errorhandler(InputError)
    @app.errorhandler(OSError)
    @app.errorhandler(ValidationError)
    def refusal(error: Exception) -> Response:
        return Response(str(error), 400, mimetype="text/plain")

    @app.after_request
    def protected(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    return app
