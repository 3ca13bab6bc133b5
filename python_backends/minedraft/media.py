"""Recognises images and other media in a request, so that every API refuses them in the same words."""

from typing import Any

_NOUNS = {"image": "an image", "audio": "audio", "video": "a video", "file": "a file", "base64": "a file"}
_MEDIA_KEYS = ("image_url", "image_embeds", "image_pil", "audio_url", "input_audio", "video_url")


def media_problem(kind: str) -> str | None:
    """Says why a content part of this type, such as `input_image`, is refused. Returns None if it is not media."""
    noun = next((noun for word, noun in _NOUNS.items() if word in kind[:64]), None)
    return noun and f"is {noun}, and this server takes only text, even for a multimodal checkpoint"


def find_media(message: dict[str, Any]) -> tuple[str, str] | None:
    """Returns the path of a chat message's first media, and why it is refused."""
    if message.get("images"):  # Ollama's form
        return "images[0]", str(media_problem("image"))
    content = message.get("content")
    for index, part in enumerate(content if isinstance(content, list) else ()):
        if isinstance(part, dict) and (kind := part.get("type")) != "text":
            # vLLM lets a part leave out its type.
            name = kind if isinstance(kind, str) else next(filter(part.get, _MEDIA_KEYS), "")
            if problem := name and media_problem(name):
                return f"content[{index}]", problem
    return None
