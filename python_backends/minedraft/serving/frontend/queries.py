"""Answers the commands that need the tokenizer but not the engine. The gateway, which has no tokenizer, sends them."""

import json
from collections.abc import Generator
from typing import Any

import msgspec

from minedraft.engine.inputs.chat import describe_template
from minedraft.engine.inputs.processor import InputProcessor
from minedraft.serving.frontend.inputs import RequestInputs
from minedraft.serving.frontend.lanes import Lane, lane_for_size
from minedraft.serving.frontend.prompts import has_many_options, read_prompt, render_in_child

# minedraft_describe        the fields of `minedraft_client.ServerInfo`
# minedraft_tokenize        the prompt's token ids, in slices that are each JSON text, and with minedraft_token_strs
#                           a map from each id to its name
# minedraft_detokenize      the text of `input_ids`
# minedraft_tokenizer_info  the tokenizer's special tokens and chat template
QUERIES = frozenset({"describe", "tokenize", "detokenize", "tokenizer_info"})

_IDS_PER_SLICE = 1 << 16  # a client holds its GIL while it parses one
_TOKENIZER_FIELDS = ("chat_template", "model_max_length", "add_bos_token", "add_eos_token", "padding_side")


def answer_query(inputs: RequestInputs, processor: InputProcessor, model_name: str) -> Generator[Lane, None, str]:
    """Returns the answer as JSON."""
    yield from lane_for_size(inputs.num_bytes)
    parameters, tokenizer = processor.parameters(inputs.sampling_parameters()), processor.tokenizer
    answer: dict[str, Any]
    if "describe" in inputs.commands:
        answer = {
            "model": model_name,
            "max_model_len": processor.model.max_model_len,
            "max_prompt_bytes": inputs.max_prompt_bytes,
            "adapters": processor.model.adapters,
        }

        def describe() -> str:
            return json.dumps(answer | describe_template(tokenizer, parameters.chat_template_kwargs))

        return (yield from render_in_child(describe)) if has_many_options(parameters) else describe()
    if "tokenize" in inputs.commands:
        tokens = (yield from read_prompt(inputs, parameters, processor, must_fit=False)).tokens
        slices = (tokens[start : start + _IDS_PER_SLICE] for start in range(0, len(tokens), _IDS_PER_SLICE))
        answer = {"token_id_slices": [msgspec.json.encode(each).decode() for each in slices]}
        if "token_strs" in inputs.commands:
            answer["token_strs"] = {id_: tokenizer.backend_tokenizer.id_to_token(id_) for id_ in set(tokens)}
    elif "detokenize" in inputs.commands:
        answer = {"text": processor.decode("input_ids", inputs.tensors.get("input_ids", []))}
    else:
        answer = {name: value for name in _TOKENIZER_FIELDS if (value := getattr(tokenizer, name, None)) is not None}
        answer |= {"tokenizer_class": type(tokenizer).__name__, **tokenizer.special_tokens_map}
    return msgspec.json.encode(answer).decode()
