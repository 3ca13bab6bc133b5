"""The requests of request_sizes.py: one for each list or string on each route, at a size that can be scaled."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from minedraft.engine.inputs import limits as server
from minedraft.gateway import limits as gateway
from minedraft.gateway.bodies import MAX_BODY_BYTES
from minedraft.request_limits import MAX_JSON_VALUES, MAX_MESSAGES, MAX_PARAMETER_BYTES, count_json_values

CONTEXT = 4096
VOCAB_SIZE = 8192
MAX_PROMPT_BYTES = 4 << 20  # the default for a context of 131,072 tokens
GRPC = "orchestrator over gRPC"

Json = dict[str, Any]
Fields = dict[str, Callable[[int], Json]]  # by name: what makes the body's fields for a size

_SLACK = 2048  # room under a limit on bytes or values for the rest of the request
# The largest size that each limit allows.
SIZES = {
    "body": MAX_BODY_BYTES - _SLACK,
    "prompt bytes": MAX_PROMPT_BYTES - _SLACK,
    "context": CONTEXT - 64,
    "parameter bytes": MAX_PARAMETER_BYTES - _SLACK,
    "grammar bytes": server.MAX_GRAMMAR_BYTES - _SLACK,
    "JSON values": MAX_JSON_VALUES - _SLACK,
    "token ids": gateway.MAX_TOKEN_IDS - _SLACK,
    "messages": MAX_MESSAGES - 1,
    "tools": gateway.MAX_TOOLS,
    "prompts": gateway.MAX_PROMPTS,
    "stop strings": server.MAX_STOP_STRINGS,
    "stop string length": server.MAX_STOP_STRING_LENGTH,
    "ids or biases": server.MAX_LOGIT_BIASES,
    "choices": server.MAX_CHOICES,
    "name length": 256,
    "optional properties": server.MAX_OPTIONAL_PROPERTIES,
    "bad words": server.MAX_BAD_WORDS,
    "bad word length": server.MAX_BAD_WORD_LENGTH,
    "salt length": server.MAX_CACHE_SALT_LENGTH,
}

_HI = [{"role": "user", "content": "Hi"}]
_KEEP_END = {"truncate_prompt_tokens": 64}  # so that a prompt beyond the context is tokenized whole, and served


@dataclass(frozen=True)
class Case:
    route: str
    field: str
    limit: str  # a key of SIZES
    body: Callable[[int], Json]


def text(size: int) -> str:
    return ("Lorem ipsum dolor. " * (size // 19 + 1))[:size]


def copies(item: Any, num_values: int) -> list[Any]:
    """As many copies of `item` as make this many JSON values."""
    return [item] * (num_values // count_json_values(json.dumps(item)))


def _tool(name: str = "f", **fields: Any) -> Json:
    return {"type": "function", "function": {"name": name, **fields}}


def _schema(size: int) -> Json:
    return {"type": "object", "properties": {f"p{index}": {"type": "string"} for index in range(size // 31)}}


def _called(name: str = "f", arguments: str = "{}", id_: str = "1", count: int = 1) -> Json:
    calls = [{"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}] * count
    return {"messages": [*_HI, {"role": "assistant", "tool_calls": calls}]}


def _biases(count: int) -> Json:
    return {"logit_bias": dict.fromkeys(map(str, range(count)), 1)}


def _stops(count: int) -> list[str]:
    return [f"{index:{server.MAX_STOP_STRING_LENGTH}}" for index in range(count)]


_PARAMETERS: dict[str, Fields] = {
    "stop strings": {"stop": lambda n: {"stop": _stops(n)}},
    "stop string length": {"stop[0]": lambda n: {"stop": [text(n)]}},
    "ids or biases": {
        "stop_token_ids": lambda n: {"stop_token_ids": list(range(n))},
        "logit_bias": _biases,
    },
    "grammar bytes": {
        "structured_outputs.json": lambda n: {"structured_outputs": {"json": _schema(n)}},
        "structured_outputs.regex": lambda n: {"structured_outputs": {"regex": "a?" * (n // 2)}},
        "structured_outputs.choice": lambda n: {"guided_choice": [f"{index:28}" for index in range(n // 32)]},
        "structured_outputs.grammar": lambda n: {"guided_grammar": "start: " + '"a" ' * (n // 4)},
        "response_format": lambda n: {
            "response_format": {"type": "json_schema", "json_schema": {"schema": {"description": text(n)}}}
        },
    },
    "parameter bytes": {
        "chat_template_kwargs.a": lambda n: {"chat_template_kwargs": {"a": text(n)}},
        "user": lambda n: {"user": text(n)},
        "id": lambda n: {"id": text(n)},
        "vllm_xargs": lambda n: {"vllm_xargs": {"a": text(n)}},
        "prediction": lambda n: {"prediction": {"type": "content", "content": text(n)}},
        "lora_name": lambda n: {"lora_name": text(n)},
        "an unknown name": lambda n: {text(n): 1},
        "unknown names": lambda n: {f"{index:09}": 1 for index in range(n // 16)},
    },
    "JSON values": {
        "chat_template_kwargs": lambda n: {"chat_template_kwargs": {"a": copies([], n)}},
        "allowed_token_ids": lambda n: {"allowed_token_ids": [index % VOCAB_SIZE for index in range(n)]},
        "prediction as ids": lambda n: {"prediction": [index % VOCAB_SIZE for index in range(n)]},
        "prediction parts": lambda n: {"prediction": {"type": "content", "content": copies({"text": "a"}, n // 2)}},
    },
    "optional properties": {"optional properties": lambda n: {"guided_json": _schema(31 * n)}},
    "name length": {"reasoning_tags": lambda n: {"guided_regex": "a", "reasoning_tags": [text(n), text(n)]}},
    "bad words": {"bad_words": lambda n: {"bad_words": [f"w{index}" for index in range(n)]}},
    "bad word length": {"bad_words, each long": lambda n: {"bad_words": [f"{i}{text(n - 4)}" for i in range(1024)]}},
    "salt length": {"cache_salt": lambda n: {"cache_salt": text(n)}},
    "choices": {"n, with 20 logprobs": lambda n: {"n": n, "logprobs": 20, "max_tokens": 8}},
}
_MESSAGES: dict[str, Fields] = {
    "messages": {"messages": lambda n: {"messages": _HI * n, **_KEEP_END}},
    "prompt bytes": {
        "messages[0].content": lambda n: {"messages": [{"role": "user", "content": text(n)}]},
        "messages[0].role": lambda n: {"messages": [{"role": text(n), "content": ""}]},
        "tool_calls[0].function.name": lambda n: _called(name=text(n)),
        "tool_calls[0].id": lambda n: _called(id_=text(n)),
        "tool_calls[0].function.arguments": lambda n: _called(arguments=json.dumps({"a": text(n)})),
    },
    "JSON values": {
        "content parts": lambda n: {"messages": [{"role": "user", "content": copies({"text": "a"}, n)}]},
        "tool_calls": lambda n: _called(count=n // 6),
        "values in arguments": lambda n: _called(arguments=json.dumps({"a": copies([], n)})),
    },
}
_PROMPT: dict[str, Fields] = {
    "context": {
        "prompt": lambda n: {"prompt": text(n)},
        "prompt as ids": lambda n: {"prompt": [9] * n},
        "prompt, with 20 logprobs": lambda n: {"prompt": [9] * n, "prompt_logprobs": 20},
    },
    "prompt bytes": {
        "prompt": lambda n: {"prompt": text(n)},
        "prompt, truncated": lambda n: {"prompt": text(n), **_KEEP_END},
        "prompt as ids, truncated": lambda n: {"prompt": [9] * (n // 4), **_KEEP_END},
    },
}
_ENVELOPE: dict[str, Fields] = {
    "body": {
        "model": lambda n: {"model": text(n)},
        "prompt_cache_key": lambda n: {"prompt_cache_key": text(n)},
    },
    "JSON values": {"metadata": lambda n: {"metadata": copies({}, n)}},
    "name length": {"request_id": lambda n: {"request_id": text(n)}},
}
_COMPLETIONS: dict[str, Fields] = {
    "prompts": {
        "prompt list": lambda n: {"prompt": ["Hi"] * n},
        "prompt list, with the most biases": lambda n: {"prompt": ["Hi"] * n, **_biases(server.MAX_LOGIT_BIASES)},
        "prompt list, with the most stops": lambda n: {"prompt": ["Hi"] * n, "stop": _stops(server.MAX_STOP_STRINGS)},
        "prompt list, scored": lambda n: {"prompt": [[7] * 128] * n, "echo": True, "logprobs": 1, "max_tokens": 0},
        "prompt list, with a slow schema": lambda n: {"prompt": ["Hi"] * n, "guided_json": _schema(200_000)},
    },
    "context": {"echo, with 20 logprobs": lambda n: {"prompt": [8] * n, "echo": True, "logprobs": 20, "n": 8}},
    "token ids": {"prompt list of ids": lambda n: {"prompt": [[9] * (n // 128)] * 128, **_KEEP_END}},
    "body": {"suffix": lambda n: {"suffix": text(n)}},
}
_CHAT: dict[str, Fields] = {
    "tools": {
        "tools": lambda n: {"tools": [_tool(f"f{index}") for index in range(n)], **_KEEP_END},
        "tools, required": lambda n: {"tools": [_tool(f"f{index}") for index in range(n)], "tool_choice": "required"},
        "functions": lambda n: {"functions": [{"name": f"f{index}"} for index in range(n)], **_KEEP_END},
        "allowed_tools": lambda n: {
            "tools": [_tool()],
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [_tool()] * n}},
        },
    },
    "parameter bytes": {
        "tools[0].function.name": lambda n: {"tools": [_tool(text(n))], "tool_choice": "required"},
        "tools[0].function.description": lambda n: {"tools": [_tool(description=text(n))]},
        "tools[0].function.parameters": lambda n: {"tools": [_tool(parameters=_schema(n))], "tool_choice": "required"},
        "documents": lambda n: {"documents": [{"text": "a"}] * (n // 15)},
    },
    "body": {
        "tool_choice.function.name": lambda n: {"tools": [_tool()], "tool_choice": _tool(text(n))},
        "chat_template": lambda n: {"chat_template": text(n)},
    },
    "context": {
        "messages, scored and returned": lambda n: {
            "messages": [{"role": "user", "content": text(n)}],
            **dict.fromkeys(("return_prompt_text", "return_token_ids"), True),
            "prompt_logprobs": 20,
        }
    },
    "JSON values": {"modalities": lambda n: {"modalities": copies("text", n)}},
    "name length": {"reasoning_effort": lambda n: {"reasoning_effort": text(n)}},
    "choices": {"n, with 20 logprobs": lambda n: {"n": n, "logprobs": True, "top_logprobs": 20, "max_tokens": 8}},
}
_RESPONSES: dict[str, Fields] = {
    "messages": {"input list": lambda n: {"input": _HI * n, **_KEEP_END}},
    "prompt bytes": {
        "input": lambda n: {"input": text(n)},
        "instructions": lambda n: {"instructions": text(n)},
        "input[0].arguments": lambda n: {
            "input": [{"type": "function_call", "call_id": "1", "name": "f", "arguments": text(n)}]
        },
        "input[0].output": lambda n: {"input": [{"type": "function_call_output", "call_id": "1", "output": text(n)}]},
    },
    "JSON values": {
        "content parts": lambda n: {"input": [{"role": "user", "content": copies({"type": "text", "text": ""}, n)}]},
        "reasoning parts": lambda n: {"input": [{"type": "reasoning", "summary": copies({"type": "text"}, n)}]},
        "include": lambda n: {"include": copies("a", n)},
        "metadata": lambda n: {"metadata": dict.fromkeys(map(str, range(n)), "")},
    },
    "tools": {"tools": lambda n: {"tools": [{"type": "function", "name": f"f{i}"} for i in range(n)], **_KEEP_END}},
    "parameter bytes": {"tools[0].name": lambda n: {"tools": [{"type": "function", "name": text(n)}]}},
    "grammar bytes": {"text.format": lambda n: {"text": {"format": {"type": "json_schema", "schema": _schema(n)}}}},
    "body": {
        "previous_response_id": lambda n: {"previous_response_id": text(n)},
        "input[0].id": lambda n: {"input": [{"id": text(n)}]},
    },
}
_ANTHROPIC: dict[str, Fields] = {
    "messages": _MESSAGES["messages"],
    "prompt bytes": {
        "system": lambda n: {"system": text(n)},
        "messages[0].content": _MESSAGES["prompt bytes"]["messages[0].content"],
        "tool_result": lambda n: {
            "messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "", "content": text(n)}]}]
        },
    },
    "JSON values": {
        "system blocks": lambda n: {"system": copies({"type": "text", "text": ""}, n)},
        "thinking blocks": lambda n: {
            "messages": [{"role": "assistant", "content": copies({"type": "thinking", "thinking": "a"}, n)}, *_HI]
        },
        "tool_use.input": lambda n: {
            "messages": [
                {"role": "assistant", "content": [{"type": "tool_use", "id": "", "name": "", "input": {"": [1] * n}}]}
            ]
        },
    },
    "tools": {"tools": lambda n: {"tools": [{"name": f"f{i}", "input_schema": {}} for i in range(n)], **_KEEP_END}},
    "parameter bytes": {"tools[0].input_schema": lambda n: {"tools": [{"name": "f", "input_schema": _schema(n)}]}},
    "grammar bytes": {
        "output_config.format": lambda n: {"output_config": {"format": {"type": "json_schema", "schema": _schema(n)}}}
    },
    "stop strings": {"stop_sequences": lambda n: {"stop_sequences": _stops(n)}},
}
_TOKENIZE: dict[str, Fields] = {
    "prompt bytes": {"prompt": lambda n: {"prompt": text(n), "return_token_strs": True}},
    "messages": {"messages": lambda n: {"messages": _HI * n}},
}
# Inputs that Triton's models take as tensors. On /generate, any other key is a request parameter.
_TENSORS: dict[str, Fields] = {
    "stop strings": {"stop_words": lambda n: {"stop_words": _stops(n)}},
    "parameter bytes": {"bad_words[0]": lambda n: {"bad_words": [text(n)]}},
    "ids or biases": {"bad_words": lambda n: {"bad_words": [""] * n}},
}
_ORCHESTRATOR_TENSORS: dict[str, Fields] = {
    "stop strings": {"stop tensor": lambda n: {"stop": _stops(n)}},
    "ids or biases": {"stop_token_ids tensor": lambda n: {"stop_token_ids": [9] * n}},
    "parameter bytes": {
        "chat_template_kwargs tensor": lambda n: {"chat_template_kwargs": json.dumps({"a": text(n)})},
        "image": lambda n: {"image": [text(n)]},
        "embedding_request": lambda n: {"embedding_request": text(n)},
    },
}
_GENERATE: dict[str, Fields] = {
    "prompt bytes": {"text_input": lambda n: {"text_input": text(n)}},
    "parameter bytes": {"a request parameter": lambda n: {"user": text(n)}},
}
_ORCHESTRATOR_GENERATE: dict[str, Fields] = {
    "prompt bytes": {"input_ids": lambda n: {"input_ids": [9] * (n // 4)}},
    "messages": {"messages": lambda n: {"messages": json.dumps(_HI * n)}},
    "parameter bytes": {"sampling_parameters": lambda n: {"sampling_parameters": json.dumps({"user": text(n)})}},
    "choices": {
        "n, with 20 logprobs, unstreamed": lambda n: {"n": n, "logprobs": 20, "max_tokens": 8, "return_logprobs": True}
    },
}
_ENSEMBLE: dict[str, Fields] = {
    "grammar bytes": {
        "guided_decoding_guide": lambda n: {"guided_decoding_guide_type": "regex", "guided_decoding_guide": text(n)}
    },
    "parameter bytes": {"guided_decoding_guide_type": lambda n: {"guided_decoding_guide_type": text(n)}},
    "ids or biases": {
        "embedding_bias_words": lambda n: {"embedding_bias_words": [""] * n, "embedding_bias_weights": [0.0] * n}
    },
}


def _as_tensors(body: Json) -> Json:
    """Rewrites a body of the gateway's form as the orchestrator's inputs."""
    prompt, messages = body.pop("prompt", "Hi"), body.pop("messages", None)
    name = "text_input" if isinstance(prompt, str) else "input_ids"
    return ({"messages": json.dumps(messages)} if messages else {name: prompt}) | {
        "sampling_parameters": json.dumps({"max_tokens": 2, **body})
    }


def _with_prompt(body: Json) -> Json:
    return body if body.keys() & {"input_ids", "messages"} else {"text_input": "Hi", **body}


def _with(**usual: Any) -> Callable[[Json], Json]:
    return lambda body: usual | body


def all_cases() -> Iterator[Case]:
    chat = _with(messages=_HI, max_tokens=2)
    tensors = (_GENERATE, _TENSORS, _ORCHESTRATOR_TENSORS, _ORCHESTRATOR_GENERATE)
    routes: list[tuple[str, Callable[[Json], Json], tuple[dict[str, Fields], ...]]] = [
        (GRPC, _as_tensors, (_PROMPT, _MESSAGES, _PARAMETERS)),
        ("/v2/models/orchestrator/generate", _with_prompt, tensors),
        ("/v2/models/oneshot/generate", _with_prompt, tensors),
        ("/v2/models/ensemble/generate", _with(text_input="Hi", max_tokens=2), (_GENERATE, _TENSORS, _ENSEMBLE)),
        ("/v1/completions", _with(prompt="Hi", max_tokens=2), (_PROMPT, _COMPLETIONS, _PARAMETERS, _ENVELOPE)),
        ("/v1/chat/completions", chat, (_MESSAGES, _CHAT, _ENVELOPE, {"JSON values": _PARAMETERS["JSON values"]})),
        ("/v1/responses", _with(input="Hi", max_output_tokens=2), (_RESPONSES,)),
        ("/v1/responses/input_tokens", _with(), ({"messages": _RESPONSES["messages"]},)),
        ("/v1/messages", chat, (_ANTHROPIC,)),
        ("/v1/messages/count_tokens", _with(), ({"messages": _MESSAGES["messages"]},)),
        ("/tokenize", _with(), (_TOKENIZE,)),
        ("/detokenize", _with(), ({"prompt bytes": {"tokens": lambda n: {"tokens": [9] * (n // 4)}}},)),
    ]
    for route, complete, groups in routes:
        for limit, fields in (item for group in groups for item in group.items()):
            for field, make in fields.items():
                yield Case(route, field, limit, _composed(complete, make))


def _composed(complete: Callable[[Json], Json], make: Callable[[int], Json]) -> Callable[[int], Json]:
    return lambda size: complete(make(size))
