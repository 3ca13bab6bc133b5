"""Finds the text model inside a multimodal checkpoint, so that it loads as a plain language model."""

import re
from typing import Any

# The model_type of each wrapper whose text model is served alone. Gemma's wrappers load whole, and are not here.
WRAPPERS = ("qwen3_5", "qwen3_5_moe", "mistral3", "llama4", "kimi_k25")
# From the start of a stored tensor's name to the start of its name in the language model.
TEXT_NAMES = {
    r"^language_model\.model\.blocks\.": "model.layers.",  # as transformers saves Kimi K2.5
    r"^language_model\.model\.": "model.",
    r"^model\.language_model\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
}


def text_model_config(config: Any) -> Any:
    """Returns a wrapper's text config, with the values that only the wrapper has. Any other config is its own."""
    if config.model_type not in WRAPPERS:
        return config
    text = config.get_text_config()
    for key in ("architectures", "dtype", "tie_word_embeddings", "quantization_config"):
        if value := getattr(config, key, None):
            setattr(text, key, value)
    text.wrapper_type = config.model_type
    return text


def is_unwrapped(config: Any) -> bool:
    """Whether `text_model_config` took this config out of a wrapper, whose tensors then need `TEXT_NAMES`."""
    return hasattr(config, "wrapper_type")


def text_name(stored_name: str) -> str:
    """The name of a tensor or a layer in the language model. Those of other parts keep their names."""
    for pattern, start in TEXT_NAMES.items():
        stored_name = re.sub(pattern, start, stored_name)
    return stored_name
