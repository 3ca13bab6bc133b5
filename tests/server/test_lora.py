"""LoRA adapters on a real server: through every API, and across the loss of the verifier."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from minedraft.engine.metrics import definitions as names
from support.commands import Serve
from support.http import call
from support.lora import save_adapters
from support.servers import eventually

pytestmark = pytest.mark.slow
HI = [{"role": "user", "content": "Hi"}]
TEXT = "Once upon a time"


def check_the_gateway(url, oracles):
    sdk = openai.OpenAI(base_url=url, api_key="none")
    listed = [(each.id, each.parent) for each in sdk.models.list()]
    assert listed == [("base", None), ("alias", None), ("all", "base"), ("org/mixed", "base")]
    messages = anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key="none").messages
    greedy = {"extra_body": {"temperature": 0, "ignore_eos": True}}
    for name, oracle in oracles.items():
        model = name or "base"
        chat = sdk.chat.completions.create(model=model, messages=HI, max_tokens=16, **greedy)
        response = sdk.responses.create(model=model, input="Hi", max_output_tokens=16, **greedy)
        message = messages.create(model=model, messages=HI, max_tokens=16, **greedy)
        texts = {chat.choices[0].message.content, response.output_text, message.content[0].text}
        assert {text.strip() for text in texts} == {oracle.decode(oracle.greedy(oracle.chat("Hi"), 16)).strip()}
        completion = sdk.completions.create(model=model, prompt=TEXT, max_tokens=16, **greedy)
        assert completion.choices[0].text == oracle.decode(oracle.greedy(oracle.encode(TEXT), 16))
        assert {each.model for each in (chat, response, message, completion)} == {model}
    with pytest.raises(openai.NotFoundError, match="'mixed' does not exist"):
        sdk.completions.create(model="mixed", prompt=TEXT)
    with pytest.raises(openai.BadRequestError, match="lora_name"):
        sdk.completions.create(model="all", prompt=TEXT, extra_body={"lora_name": "org/mixed"})


def check_tritons_models(url, oracle):
    body = {"text_input": TEXT, "exclude_input_in_output": True, "temperature": 0, "max_tokens": 16}
    expected = oracle.decode(oracle.greedy(oracle.encode(TEXT), 16, ignore_eos=False))
    for model in ("orchestrator", "oneshot", "ensemble"):
        for field in ("lora_name", "model"):
            route = f"/v2/models/{model}/generate"
            assert call(url, route, body | {field: "all"}).json["text_output"] == expected
            assert f"{field} is 'none'" in call(url, route, body | {field: "none"}).json["error"]


def check_recovery(server, oracles):
    prompt, asked = [5, 6, 7], {"temperature": 0.8, "seed": 1, "max_tokens": 100, "ignore_eos": True}
    with server.client() as client, ThreadPoolExecutor() as pool:
        with server.verifier.slowed(0.2):
            streams = [client.stream(prompt, lora_name=name, **asked) for name in oracles]
            firsts = [next(stream) for stream in streams]
            with server.verifier.paused():
                eventually(server.verifier.is_holding)
                server.model("verifier").kill()
        for oracle, first, rest in zip(oracles.values(), firsts, pool.map(list, streams), strict=True):
            tokens = [token for chunk in (first, *rest) for token in chunk.token_ids]
            assert len(tokens) == 100 and rest[-1].draft_tokens
            oracle.check(prompt, tokens, margin=1e-3, **asked)
    eventually(lambda: server.scrape().get(names.RELOADS, "verifier"))


def test_adapters_are_chosen_by_name_and_outlast_the_verifier(tiny_folders, tiny_oracle, tmp_path):
    modules, oracles = save_adapters(tiny_oracle, tmp_path)
    oracles["org/mixed"] = oracles.pop("mixed")
    flags = ["--model", tiny_folders[0], "--openai-port", 0, "--served-model-name", "base", "alias"]
    flags += ["--draft-model", tiny_folders[1], "--mode", "parallel", "--enable-lora", "--max-loras", 1]
    flags += ["--lora-modules", f"all={modules['all']}", f'{{"name": "org/mixed", "path": "{modules["mixed"]}"}}']
    with Serve(tmp_path, *flags) as server:
        check_the_gateway(server.openai, oracles)
        check_tritons_models(server.http, oracles["all"])
        check_recovery(server, oracles)
        server.process.terminate()
        assert server.process.wait(60) == 0
