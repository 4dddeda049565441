"""Serves the page on loopback: its files, its view as a stream of events, and its actions."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from threading import Thread

import uvicorn
from pydantic import ValidationError, validate_call
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from ppotune.errors import InputError
from ppotune.rating.desk import Desk

_ACTIONS = ("say", "next_prompt", "new_chat", "try_again", "stop", "choose", "undo", "set_mode")
_FILES = {
    "": ("index.html", "text/html"),
    "page.css": ("page.css", "text/css"),
    "page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_SECONDS_BETWEEN_VIEWS = 0.03

Endpoint = Callable[[Request], Awaitable[Response]]


def application(desk: Desk) -> Starlette:
    actions = {name: validate_call(getattr(desk, name)) for name in _ACTIONS}

    async def file(request: Request) -> Response:
        name, kind = _FILES[request.url.path[1:]]
        return Response(files(__package__).joinpath("page", name).read_bytes(), media_type=kind)

    async def views() -> AsyncIterator[str]:
        sent = ""
        while not desk.is_closed:
            if desk.view != sent:
                yield f"retry: 1000\ndata: {(sent := desk.view)}\n\n"
            await asyncio.sleep(_SECONDS_BETWEEN_VIEWS)

    async def events(request: Request) -> Response:
        return StreamingResponse(views(), media_type="text/event-stream")

    async def act(request: Request) -> Response:
        try:
            arguments = json.loads(await request.body())
            with desk.changing():
                if desk.is_closed:
                    raise InputError("ppotune is stopping.")
                desk.note = desk.error = ""
                actions[request.url.path[1:]](**arguments)
        except (InputError, OSError) as failure:
            return PlainTextResponse(f"That did not work: {failure}", 409)
        except (ValidationError, ValueError, TypeError):
            return PlainTextResponse("The request is malformed. Load the page again.", 400)
        return Response(status_code=204)

    routes = [Route(f"/{path}", _guarded(file)) for path in _FILES]
    routes += [Route(f"/{name}", _guarded(act), methods=["POST"]) for name in _ACTIONS]
    return Starlette(routes=[*routes, Route("/events", _guarded(events))])


def _guarded(endpoint: Endpoint) -> Endpoint:
    async def guarded(request: Request) -> Response:
        if not _is_from_our_page(request):
            return PlainTextResponse("Open this page at 127.0.0.1 or localhost.", 403)
        response = await endpoint(request)
        response.headers.update(_HEADERS)
        return response

    return guarded


def _is_from_our_page(request: Request) -> bool:
    """Any site can have a browser call loopback, or point a name of its own at it."""
    host = request.headers.get("host", "")
    name, _, port = host.partition(":")
    is_link = request.url.path == "/" and request.headers.get("sec-fetch-mode") == "navigate"
    return (
        name in ("127.0.0.1", "localhost")
        and (port or "80").isdigit()
        and request.headers.get("origin", f"http://{host}") == f"http://{host}"
        and (is_link or request.headers.get("sec-fetch-site", "none") in ("none", "same-origin"))
    )


@contextmanager
def serving(desk: Desk, listener: socket.socket) -> Iterator[None]:
    """Serve on another thread. After the block, the desk takes no more actions."""
    config = uvicorn.Config(
        application(desk), log_config=None, lifespan="off", ws="none", timeout_graceful_shutdown=2
    )
    server = uvicorn.Server(config)
    thread = Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        with desk.changing():
            desk.is_closed = server.should_exit = True
        thread.join()
