"""The HTTPS routes. A request's secret is checked before any of its body is read, and the body's size as it is read."""

import asyncio
import base64
import dataclasses
import secrets
from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.requests import ClientDisconnect

from sb3_frl.network import page, protocol
from sb3_frl.network.hub import Hub, RefusedRequestError
from sb3_frl.network.invitations import hash_of
from sb3_frl.network.status import Status

#: A body may take this many seconds, and one more for each so many bytes that it may have.
BODY_SECONDS, _SLOWEST_RATE = 30.0, 10_000
_BROWSER_CONNECTIONS = 8
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
}


def _secret_hash(request: Request) -> str:
    """A browser sends the secret as a password, and anything else as a bearer token."""
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        try:
            secret = base64.b64decode(secret).decode().partition(":")[2]
        except ValueError:
            secret = ""
    return hash_of(secret.strip())


async def _body(request: Request, hub: Hub) -> bytes:
    chunks, size, announced = [], 0, int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS + hub.most_bytes / _SLOWEST_RATE):
            if announced <= hub.most_bytes:
                async for chunk in request.stream():
                    if (size := size + len(chunk)) > hub.most_bytes:
                        break
                    chunks.append(chunk)
    except TimeoutError, ClientDisconnect:
        raise hub.reject("malformed", 408, "the body did not arrive whole") from None
    if max(size, announced) > hub.most_bytes:
        raise hub.reject("malformed", 413, f"the body is longer than {hub.most_bytes:,} bytes")
    return b"".join(chunks)


def _refusal(status: int, reason: str, headers: dict[str, str] | None = None) -> Response:
    """It ends the connection, so that the rest of a body is never read. Only a late result is no reason for that."""
    closing = {} if status == 409 else {"connection": "close"}
    body = protocol.pack(protocol.Refusal(reason=reason))
    return Response(body, status, closing | (headers or {}), "application/json")


def make_app(hub: Hub, status: Callable[[], Status]) -> FastAPI:
    async def exchange(request: Request) -> Response:
        secret_hash = _secret_hash(request)
        if (agent := hub.roster.current().agents.get(secret_hash)) is None:
            return _refusal(401, "the secret is missing, wrong or revoked", {"www-authenticate": "Bearer"})
        request.state.connection.belongs_to(f"agent {agent}", 1)
        contact = hub.contacts[secret_hash]
        try:
            hub.charge(contact)
            answer = await hub.answer(agent, secret_hash, await _body(request, hub))
        except RefusedRequestError as error:
            contact.n_refused += 1
            return _refusal(error.status, error.reason)
        return Response(answer, media_type="application/octet-stream")

    async def show(request: Request) -> Response:
        if not secrets.compare_digest(_secret_hash(request), hub.roster.current().operator_hash):
            return _refusal(401, "this needs the operator's secret", {"www-authenticate": 'Basic realm="sb3-frl"'})
        request.state.connection.belongs_to("operator", _BROWSER_CONNECTIONS)
        if request.url.path == "/":
            return HTMLResponse(page.render(status()), headers=_PAGE_HEADERS)
        return JSONResponse(dataclasses.asdict(status()), headers=_PAGE_HEADERS)

    async def unknown(request: Request, error: Exception) -> Response:
        return _refusal(404, f"this server speaks protocol {protocol.VERSION}: use its version of sb3-frl")

    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={404: unknown, 405: unknown})
    app.add_route(protocol.PATH, exchange, ["POST"])
    app.add_route("/", show, ["GET"])
    app.add_route("/status.json", show, ["GET"])
    return app
