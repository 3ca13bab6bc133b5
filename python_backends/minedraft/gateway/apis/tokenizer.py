"""The bodies of vLLM's /tokenize and /detokenize routes."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

import msgspec

from minedraft.gateway import limits
from minedraft.gateway.apis.chat import ChatBody
from minedraft.gateway.bodies import Body
from minedraft.gateway.generation import Json


class TokenizeBody(ChatBody, kw_only=True):
    """Either a `prompt`, or a chat completion's `messages` with the fields that shape its prompt."""

    messages: list[Json] = []
    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    max_values = limits.MAX_TOKEN_IDS
    field_names: ClassVar[Mapping[str, str]] = {"prompt": "tokens"}

    tokens: list[Annotated[int, msgspec.Meta(ge=0)]]
