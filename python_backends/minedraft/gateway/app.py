"""The gateway's FastAPI application and its route handlers."""

import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from importlib.metadata import version
from typing import TypeVar

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from minedraft.gateway import limits
from minedraft.gateway.apis.anthropic import MessageGeneration
from minedraft.gateway.apis.anthropic_input import CountTokensBody, MessagesBody
from minedraft.gateway.apis.chat import ChatBody, ChatGeneration
from minedraft.gateway.apis.completions import CompletionBody, CompletionGeneration
from minedraft.gateway.apis.openai import encoded
from minedraft.gateway.apis.response_store import ResponseStore
from minedraft.gateway.apis.responses import ResponseGeneration
from minedraft.gateway.apis.responses_input import ResponsesBody
from minedraft.gateway.apis.tokenizer import DetokenizeBody, TokenizeBody
from minedraft.gateway.bodies import BodyReader, ParsedBody
from minedraft.gateway.conversation import ChatRequest, ConversationBody
from minedraft.gateway.errors import ApiError, error_response, invalid
from minedraft.gateway.generation import Generation, Json
from minedraft.gateway.options import RESPONSE_STORE_MIB
from minedraft.gateway.upstream import QUERY_TIMEOUT_SECONDS, Upstream
from minedraft.gateway.writer import GenerationResponse
from minedraft.settings import DEFAULT_TRITON_MODEL_NAME
from minedraft_client import ClientError, Parameters, ServerInfo, Tokenization

BodyT = TypeVar("BodyT", bound=ConversationBody)


class Gateway:
    """The route handlers.

    Clients must send one of `api_keys`, if there are any, and the first is also sent to the server at `url`.
    """

    def __init__(
        self,
        url: str,
        served_model_names: str | Sequence[str] | None,
        api_keys: str | Sequence[str] | None,
        metrics_url: str | None = None,
        response_store_mib: int = RESPONSE_STORE_MIB,
        triton_model_name: str = DEFAULT_TRITON_MODEL_NAME,
        *,
        reason_by_default: bool = False,
    ) -> None:
        self._reason_by_default = reason_by_default
        self._api_keys = _as_list(api_keys)
        key = next(iter(self._api_keys), None)
        self.upstream = Upstream(url, _as_list(served_model_names), key, metrics_url, triton_model_name)
        self.descriptors_per_request = 2 if url.startswith("http") else 1  # gRPC streams share one connection
        self._bodies, self._store = BodyReader(), ResponseStore(response_store_mib << 20)
        self._started = int(time.time())

    async def authorise(self, request: Request) -> None:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        sent = (bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        matches = [secrets.compare_digest(each.encode(), key.encode()) for each in sent for key in self._api_keys]
        if self._api_keys and not any(matches):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def complete(self, request: Request) -> Response:
        async with self._bodies.read(request, CompletionBody) as parsed:
            model, server = await self._describe(parsed.body.model)
            _choose_adapter(parsed.parameters, model, server)
            return self._run(await parsed.run(CompletionGeneration, model, parsed.body, parsed.parameters, server))

    async def chat(self, request: Request) -> Response:
        async with self._bodies.read(request, ChatBody) as parsed:
            return self._run(await parsed.run(ChatGeneration, parsed.body, await self._translate(parsed)))

    async def message(self, request: Request) -> Response:
        async with self._bodies.read(request, MessagesBody) as parsed:
            return self._run(await parsed.run(MessageGeneration, parsed.body, await self._translate(parsed)))

    async def count_message_tokens(self, request: Request) -> Json:
        async with self._bodies.read(request, CountTokensBody) as parsed:
            return {"input_tokens": len((await self._tokenize_chat(parsed)).token_ids)}

    async def respond(self, request: Request) -> Response:
        async with self._bodies.read(request, ResponsesBody) as parsed:
            parsed.num_bytes += await parsed.run(parsed.body.load_stored, self._store)
            chat = await self._translate(parsed)
            return self._run(await parsed.run(ResponseGeneration, parsed.body, chat, self._store))

    async def count_response_tokens(self, request: Request) -> Json:
        async with self._bodies.read(request, ResponsesBody) as parsed:
            parsed.num_bytes += await parsed.run(parsed.body.load_stored, self._store)
            count = len((await self._tokenize_chat(parsed)).token_ids)
            return {"object": "response.input_tokens", "input_tokens": count}

    async def stored_response(self, id_: str, request: Request) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            raise invalid("stream", "is not supported for a stored response")
        return Response(self._store.get(id_).response, media_type="application/json")

    async def delete_response(self, id_: str) -> Json:
        self._store.delete(id_)
        return {"id": id_, "object": "response", "deleted": True}

    async def tokenize(self, request: Request) -> Response:
        async with self._bodies.read(request, TokenizeBody) as parsed:
            body, (_, server) = parsed.body, await self._describe(parsed.body.model)
            if (body.prompt is None) == (not body.messages):
                raise invalid("prompt", "or messages must be sent, but not both")
            if body.prompt is None:
                tokens = await self._tokenize_chat(parsed, with_strs=body.return_token_strs)
            else:
                await parsed.run(limits.check_parameters, parsed.parameters)
                limits.check_prompt("prompt", body.prompt, server)
                tokens = await self.upstream.client.tokenize(
                    body.prompt, with_strs=body.return_token_strs, timeout=QUERY_TIMEOUT_SECONDS, **parsed.parameters
                )
            answer = {"count": len(tokens.token_ids), "max_model_len": server.max_model_len}
            lists = {"tokens": tokens.token_ids, "token_strs": tokens.token_strs}
            return _json_response(answer | {name: await parsed.run(encoded, each) for name, each in lists.items()})

    async def detokenize(self, request: Request) -> Response:
        async with self._bodies.read(request, DetokenizeBody) as parsed:
            limits.check_prompt("tokens", parsed.body.tokens, (await self._describe(parsed.body.model))[1])
            text = await self.upstream.client.detokenize(parsed.body.tokens, timeout=QUERY_TIMEOUT_SECONDS)
        return _json_response({"prompt": text})

    async def tokenizer_info(self) -> Json:
        return await self.upstream.client.tokenizer_info(timeout=QUERY_TIMEOUT_SECONDS)

    async def models(self) -> Json:
        names = self.upstream.model_names(await self.upstream.describe())
        return {"object": "list", "data": [await self.model(name) for name in names]}

    async def model(self, name: str) -> Json:
        first_name, server = await self._describe(name)
        is_adapter = name in server.adapters
        return {
            "id": name or first_name,
            "object": "model",
            "created": self._started,
            "owned_by": "minedraft",
            "root": name if is_adapter else server.model,
            "parent": self.upstream.model_name(None, server) if is_adapter else None,
            "max_model_len": server.max_model_len,
        }

    async def health(self) -> Response:
        await self.upstream.client.check_health(timeout=QUERY_TIMEOUT_SECONDS)
        return Response()

    async def metrics(self) -> Response:
        return Response(await self.upstream.metrics(), media_type="text/plain; version=0.0.4")

    async def _describe(self, requested: str | None, options: Json | None = None) -> tuple[str, ServerInfo]:
        server = await self.upstream.describe(options)
        return self.upstream.model_name(requested, server), server

    async def _translate(self, parsed: ParsedBody[BodyT]) -> ChatRequest:
        """Makes the body's conversation, and prepares it for the served model."""
        conversation = await parsed.run(parsed.body.conversation, parsed.parameters)
        await parsed.run(conversation.check_sizes)
        model, server = await self._describe(parsed.body.model, conversation.template_options)
        prepared = await parsed.run(conversation.prepare, server, self._reason_by_default)
        _choose_adapter(prepared.parameters, model, server)
        return ChatRequest(model, conversation, prepared)

    async def _tokenize_chat(self, parsed: ParsedBody[BodyT], *, with_strs: bool = False) -> Tokenization:
        chat = (await self._translate(parsed)).prepared
        return await self.upstream.client.tokenize(
            chat.messages, with_strs=with_strs, timeout=QUERY_TIMEOUT_SECONDS, **chat.parameters
        )

    def _run(self, generation: Generation) -> Response:
        return GenerationResponse(generation, self.upstream.client)


def build_app(gateway: Gateway, root_path: str | None = None) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with gateway.upstream.client:
            yield

    async def get_version() -> Json:
        return {"version": installed}

    installed = version("minedraft-triton")
    app = FastAPI(lifespan=lifespan, openapi_url=None, root_path=(root_path or "").rstrip("/"))
    authorised = APIRouter(dependencies=[Depends(gateway.authorise)])
    authorised.post("/v1/chat/completions")(gateway.chat)
    authorised.post("/v1/completions")(gateway.complete)
    authorised.post("/v1/responses")(gateway.respond)
    authorised.post("/v1/responses/input_tokens")(gateway.count_response_tokens)
    authorised.get("/v1/responses/{id_}")(gateway.stored_response)
    authorised.delete("/v1/responses/{id_}")(gateway.delete_response)
    authorised.post("/v1/messages")(gateway.message)
    authorised.post("/v1/messages/count_tokens")(gateway.count_message_tokens)
    authorised.get("/v1/models")(gateway.models)
    authorised.get("/v1/models/{name:path}")(gateway.model)
    authorised.post("/tokenize")(gateway.tokenize)
    authorised.post("/detokenize")(gateway.detokenize)
    authorised.get("/tokenizer_info")(gateway.tokenizer_info)
    app.include_router(authorised)
    app.api_route("/health", methods=["GET", "HEAD"])(gateway.health)
    app.api_route("/ping", methods=["GET", "HEAD", "POST"])(gateway.health)
    app.get("/metrics")(gateway.metrics)
    app.get("/version")(get_version)
    for kind in (ApiError, ClientError, HTTPException, ClientDisconnect, RecursionError, Exception):
        app.add_exception_handler(kind, error_response)
    return app


def _choose_adapter(parameters: Parameters, model: str, server: ServerInfo) -> None:
    if model in server.adapters and (parameters.get("lora_name") or model) != model:
        raise invalid("lora_name", "must be left out, since model names another adapter")
    if model in server.adapters:
        parameters["lora_name"] = model


def _as_list(values: str | Sequence[str] | None) -> list[str]:
    return [each for each in ([values] if isinstance(values, str) else values or ()) if each]


def _json_response(value: Json) -> Response:
    """FastAPI's own encoding would visit each token in Python."""
    return Response(msgspec.json.encode(value), media_type="application/json")
