"""The body fields of OpenAI and vLLM that no route acts on: those that are dropped, and those that are refused."""

from collections.abc import Mapping
from typing import Any

from minedraft.gateway.errors import invalid

# None of these can change the output of a text model.
IGNORED = frozenset(
    [
        "cache_prompt",
        "media_io_kwargs",
        "metadata",
        "mm_payload",
        "mm_processor_kwargs",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "return_mm_kwargs",
        "return_token_offsets",  # vLLM reads it only on its /render routes
        "routed_experts_prompt_start",
        "safety_identifier",
        "service_tier",
        "session_id",
        "store",
        "stream_interval",
    ]
)
# Features that the server lacks, and the nearest alternative to each.
UNSUPPORTED = {
    "chat_template": "start the server with --chat-template",
    "ec_transfer_params": "leave it out",
    "enable_response_messages": "send return_token_ids to chat completions",
    "kv_transfer_params": "leave it out",
    "logprob_token_ids": "ask for the most likely tokens, or score each candidate with prompt_logprobs",
    "previous_input_messages": "send previous_response_id",
    "prompt_embeds": "send text or token ids",
    "repetition_detection": "use repetition_penalty or a token limit",
    "thinking_token_budget": "use reasoning_effort or a token limit",
    "watermarking": "leave it out",
}


def check_supported(given: Mapping[str, Any]) -> None:
    """Raises a 400 if a field asks for a missing feature. An empty or false value asks for none."""
    for name in sorted(given.keys() & UNSUPPORTED):
        if given[name] != -1 if name == "thinking_token_budget" else given[name]:
            raise invalid(name, f"is not supported; {UNSUPPORTED[name]}")
