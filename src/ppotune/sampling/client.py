"""HTTP calls to an inference server: concurrent, in the background, with timeouts and retries."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import httpx

from ppotune import interrupts
from ppotune.errors import InputError
from ppotune.redaction import without_login

Result = TypeVar("Result")

_KEY_VARIABLE = "VLLM_API_KEY"
_SECONDS_BEFORE_RETRIES: tuple[float, ...] = (1, 4)
_LONGEST_QUOTE = 400


class ServerError(OSError):
    """The server is gone, or has refused a call."""


class Client:
    """An HTTP client whose coroutines run on a background thread. Submit them with `start`."""

    def __init__(self, url: str, timeout: float) -> None:
        # httpx logs each request's URL, so the login is passed apart from it.
        self.address = without_login(url).rstrip("/").removesuffix("/v1")
        login, key = httpx.URL(url), os.environ.get(_KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{_KEY_VARIABLE} holds a character that HTTP forbids. Set it again.")
        self._secrets, self._timeout = list(filter(None, [key, login.password])), timeout
        self._http = httpx.AsyncClient(
            base_url=self.address,
            auth=(login.username, login.password) if login.userinfo else None,
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=None,
            # The server would close idle connections during each update.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def wait(self, future: Future[Result]) -> Result:
        """Block until the result is ready. A signal such as Ctrl-C interrupts the wait."""
        with interrupts.allowed():
            return future.result()

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        return self.wait(self.start(work))

    def close(self) -> None:
        """Requests that are still open are dropped, and the server then aborts them."""

        async def end() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await self._http.aclose()

        asyncio.run_coroutine_threadsafe(end(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def call(self, path: str, body: Any = None, *, remedy: str) -> httpx.Response:
        """POST the body as JSON, or GET without one. `remedy` is the advice if the call fails."""
        for pause in (0, *_SECONDS_BEFORE_RETRIES):
            await asyncio.sleep(pause)
            try:
                # httpx's own timeouts apply to each read, not to the whole request.
                async with asyncio.timeout(self._timeout):
                    method = "GET" if body is None else "POST"
                    response = await self._http.request(method, path, json=body)
            except TimeoutError:
                cause = f"no result in {self._timeout:g} seconds"
                advice = "If it is only slow, raise sampler_timeout."
            except httpx.RequestError as failure:
                cause, advice = repr(failure), "Check that it runs, and that sampler_url is right."
            else:
                if response.is_success:
                    return response
                status, advice = response.status_code, remedy
                cause = f"status {status}, {response.text}"
                if status in (401, 403):
                    advice = f"Set {_KEY_VARIABLE}, or give sampler_url with its user and password."
                if status < 500 and status != 429:
                    break
        for secret in self._secrets:
            cause = cause.replace(secret, "***")
        quote = " ".join(cause.split())[:_LONGEST_QUOTE]
        raise ServerError(f"The server at {self.address} failed at {path} ({quote}). {advice}")
