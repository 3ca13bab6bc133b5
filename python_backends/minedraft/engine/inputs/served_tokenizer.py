"""Loads the tokenizer that the server uses, with the chat template that its settings choose."""

from pathlib import Path
from typing import Any

from minedraft.checkpoints.hub import fetch_tokenizer
from minedraft.checkpoints.vocabulary import load_tokenizer
from minedraft.engine.inputs.chat import configure_chat
from minedraft.errors import StartupError
from minedraft.settings import EngineSettings


def load_served_tokenizer(settings: EngineSettings, model: str, folder: Path) -> tuple[Any, Path]:
    """Returns the tokenizer and its folder. That is `folder`, the target's, unless the settings name a tokenizer."""
    if settings.tokenizer:
        model, folder = settings.tokenizer, fetch_tokenizer(settings.tokenizer, settings.tokenizer_revision)
    tokenizer = load_tokenizer(model, folder)
    configure_chat(
        tokenizer, _template_source(tokenizer, settings.chat_template), settings.default_chat_template_kwargs
    )
    return tokenizer, folder


def _template_source(tokenizer: Any, template: str | None) -> str | None:
    if template is None or "{" in template:
        return template
    named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
    if template not in named:
        choices = f", or one of the tokenizer's templates ({', '.join(named)})" if named else ""
        raise StartupError(f"--chat-template '{template}' is not a file that exists or Jinja source{choices}.")
    return str(named[template])
