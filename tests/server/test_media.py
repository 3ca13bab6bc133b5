"""An image, or other media, is refused in the same words on every API."""

import json

import pytest

from support.http import call

DATA = "A" * 400_000  # over the limit on a prompt's size, as a real image is
URL = f"data:image/png;base64,{DATA}"
SOURCE = {"type": "base64", "media_type": "image/png", "data": DATA}
TEXT = {"type": "text", "text": "What is this?"}
CHAT = "/v1/chat/completions"


def asking(part):
    return [{"role": "user", "content": [TEXT, part]}]


@pytest.mark.parametrize(
    ("route", "body", "start"),
    [
        (CHAT, asking({"type": "image_url", "image_url": {"url": URL}}), "messages[0].content[1] is an image"),
        (CHAT, asking({"image_url": URL, "text": "a caption"}), "messages[0].content[1] is an image"),
        (CHAT, asking({"type": "input_audio", "input_audio": {"data": DATA}}), "messages[0].content[1] is audio"),
        (CHAT, [{"role": "user", "content": "Hi", "images": [DATA]}], "messages[0].images[0] is an image"),
        ("/tokenize", asking({"type": "video_url", "video_url": {}}), "messages[0].content[1] is a video"),
        ("/v1/responses", asking({"type": "input_image", "image_url": URL}), "input[0].content[1] is an image"),
        (
            "/v1/responses/input_tokens",
            [{"type": "function_call_output", "call_id": "1", "output": [{"type": "input_file"}]}],
            "input[0].output[0] is a file",
        ),
        ("/v1/messages", asking({"type": "image", "source": SOURCE}), "messages[0].content[1] is an image"),
        ("/v1/messages", asking({"type": "document", "source": SOURCE}), "messages[0].content[1].source is a file"),
        (
            "/v1/messages/count_tokens",
            asking({"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": SOURCE}]}),
            "messages[0].content[1].content[0] is an image",
        ),
    ],
    ids=range(10),
)
def test_the_gateway_names_the_part(gateway_url, route, body, start):
    reply = call(gateway_url, route, {"input" if "responses" in route else "messages": body, "max_tokens": 1})
    assert reply.status == 400
    assert reply.json["error"]["message"].startswith(f"{start}, and this server takes only text")


@pytest.mark.parametrize("model", ["orchestrator", "oneshot"])
def test_tritons_models_name_the_input(tiny_server, model):
    for body, start in (
        ({"text_input": "x", "image": DATA * 3}, "image"),
        ({"messages": json.dumps(asking({"type": "image", "text": "a caption"}))}, "messages[0].content[1]"),
    ):
        status, answer = tiny_server.generate(model, **body)
        assert status == 400 and f"{start} is an image, and this server takes only text" in answer["error"]
