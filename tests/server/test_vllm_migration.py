"""A server started with vLLM's command line, and a Triton that holds two deployments under chosen names."""

import json
import shutil
import subprocess
from pathlib import Path

import openai
import pytest

from minedraft.cli.main import main
from minedraft.launch.addresses import Addresses
from minedraft.launch.installation import find_installation
from minedraft.launch.server import Server
from minedraft_client import Client
from support import models
from support.http import call
from support.servers import MINEDRAFT, Served, eventually

pytestmark = pytest.mark.slow


def test_serve_takes_vllms_command_line(tiny_folders, tiny_oracle, tmp_path):
    target = Path(shutil.copytree(tiny_folders[0], tmp_path / "target"))
    (target / "generation_config.json").write_text(json.dumps({"top_k": 1, "eos_token_id": models.EOS_IDS}))
    tokenizer = models.byte_tokenizer()
    tokenizer.add_tokens(["<unused>"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "chat.jinja").write_text(models.TEMPLATE.replace("{{ m.content }}", "[{{ m.content }}]"), "utf-8-sig")
    (tmp_path / "serve.yaml").write_text("served-model-name: [one, two]\napi_key: [k1, k2]\nroot-path: /llm\n")
    flags = "--port 0 --config serve.yaml --dtype float --max_model_len 1k --chat-template chat.jinja --seed 3"
    flags += " --default-chat-template-kwargs.speaker bot --override-generation-config.max_new_tokens 8"
    flags += " --tokenizer tokenizer --triton-model-name vllm_model --enable-auto-tool-choice --tool-call-parser hermes"
    command = [*MINEDRAFT, "serve", "target", *flags.split()]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as serve:
        try:
            url = serve.stdout.readline().split()[2]
            sdk = openai.OpenAI(base_url=url.replace("/v1", "/llm/v1"), api_key="k2")
            assert [(each.id, each.max_model_len) for each in sdk.models.list()] == [("one", 1000), ("two", 1000)]
            answer = sdk.chat.completions.create(
                model="two",
                messages=[{"role": "user", "content": "Hi"}],
                max_tokens=100,
                extra_body={"return_token_ids": True, "ignore_eos": True},
            )
            prompt = tiny_oracle.encode("<|start|>user\n[Hi]<|end|><|start|>bot\n")
            assert (answer.prompt_token_ids, answer.choices[0].token_ids) == (prompt, tiny_oracle.greedy(prompt, 8))
            tokens = call(url, "/tokenize", {"prompt": "<unused>"}, headers={"x-api-key": "k1"}).json["tokens"]
            assert tokens == [models.VOCAB_SIZE] and call(url, "/v1/models").status == 401
            assert 'model="vllm_model"' in call(url, "/metrics").body.decode()
        finally:
            serve.terminate()
            _, progress = serve.communicate(timeout=60)
    assert serve.returncode == 0 and "--tool-call-parser has no effect" in progress and "Traceback" not in progress


def test_one_triton_holds_two_deployments_and_each_reloads_its_own_workers(tiny_folders, tiny_oracle, tmp_path):
    (tmp_path / "model.json").write_text(json.dumps({"model": tiny_folders[0], "disable_log_requests": True}))
    repository = tmp_path / "models"
    assert main(["export", str(repository), "--model-json", str(tmp_path / "model.json")]) == 0
    assert main(["export", str(repository), "--model", tiny_folders[1], "--triton-model-name", "other"]) == 0
    flags = ["--model-control-mode=explicit", "--load-model=*"]
    with Server(find_installation(), repository, Addresses(), print, flags, model_name="vllm_model") as server:
        server.wait_until_ready()
        served, prompt, texts = Served(server), "Once upon a time", {}
        for name in ("vllm_model", "other"):
            body = {"text_input": prompt, "exclude_input_in_output": True, "temperature": 0, "max_tokens": 40}
            answers = [served.generate(name + role, **body) for role in ("", "_oneshot", "_ensemble")]
            (texts[name],) = {answer["text_output"] for _, answer in answers}
        expected = tiny_oracle.greedy(tiny_oracle.encode(prompt), 40, ignore_eos=False)
        assert texts["vllm_model"] == tiny_oracle.decode(expected) != texts["other"]

        before = server.processes()
        before["other_verifier"].kill()
        with Client(served.grpc, model_name="other", timeout=90) as client:
            eventually(lambda: server.processes().get("other_verifier") not in (None, before["other_verifier"]))
            assert client.generate(prompt, temperature=0, max_tokens=40).text == texts["other"]
        assert server.processes()["vllm_model_verifier"] == before["vllm_model_verifier"]
