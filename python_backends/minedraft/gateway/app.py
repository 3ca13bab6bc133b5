"""The routes."""

import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from minedraft.gateway.answering import Answer
from minedraft.gateway.bodies import ChatBody, CompletionBody, read_body
from minedraft.gateway.chat import ChatJob, template_options
from minedraft.gateway.completions import CompletionJob
from minedraft.gateway.errors import ApiError, translated
from minedraft.gateway.job import Json
from minedraft_client import AsyncClient, ClientError, ServerInfo

_ASK_SECONDS = 30
_REMEMBER_SECONDS = 60  # the deployment behind a gateway may be replaced
_MOST_REMEMBERED = 64


class Gateway:
    """`api_key` is asked of clients, and sent to the server."""

    def __init__(self, url: str, served_model_name: str | None, api_key: str | None) -> None:
        self.client = AsyncClient(url, api_key=api_key)
        self._name, self._api_key = served_model_name, api_key
        self._started = int(time.time())
        self._described: dict[int, tuple[float, ServerInfo]] = {}  # by the template's options

    async def authorise(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self._api_key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), self._api_key.encode())
        ):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def chat(self, request: Request) -> Response:
        body, parameters = await read_body(request, ChatBody)
        server = await self._describe(template_options(body))
        return Answer(ChatJob(self._model(body.model, server), body, parameters, server), self.client)

    async def complete(self, request: Request) -> Response:
        body, parameters = await read_body(request, CompletionBody)
        return Answer(CompletionJob(self._model(body.model, await self._describe({})), body, parameters), self.client)

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model("")]}

    async def model(self, name: str) -> Json:
        server = await self._describe({})
        return {
            "id": self._model(name, server),
            "object": "model",
            "created": self._started,
            "owned_by": "minedraft",
            "max_model_len": server.max_model_len,
        }

    async def health(self) -> Response:
        await self.client.check_health(timeout=_ASK_SECONDS)
        return Response()

    def _model(self, asked: str | None, server: ServerInfo) -> str:
        name = self._name or server.model
        if asked and asked != name:
            message = f"the model '{asked[:200]}' does not exist; this server has '{name}'"
            raise ApiError(404, message, param="model", code="model_not_found")
        return name

    async def _describe(self, options: dict[str, Any]) -> ServerInfo:
        key = hash(json.dumps(options))
        expiry, server = self._described.get(key, (0.0, None))
        if server is None or time.monotonic() > expiry:
            server = await self.client.describe(options, timeout=_ASK_SECONDS)
            if len(self._described) >= _MOST_REMEMBERED:
                self._described.clear()
            self._described[key] = time.monotonic() + _REMEMBER_SECONDS, server
        return server


def build_app(gateway: Gateway) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with gateway.client:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    guarded = APIRouter(prefix="/v1", dependencies=[Depends(gateway.authorise)])
    guarded.post("/chat/completions")(gateway.chat)
    guarded.post("/completions")(gateway.complete)
    guarded.get("/models")(gateway.models)
    guarded.get("/models/{name:path}")(gateway.model)
    app.include_router(guarded)
    app.get("/health")(gateway.health)
    for kind in (ApiError, ClientError, HTTPException, ClientDisconnect, RecursionError, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response()
        case ClientError():
            return translated(error).response()
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path[:200]}").response()
        case ClientDisconnect() | RecursionError():
            return ApiError(400, "the body is cut off, or nested too deeply").response()
    return ApiError(500, "the gateway failed; see its log").response()
