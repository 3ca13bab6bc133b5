#!/usr/bin/env python3
"""Run command lines from vLLM's docs and recipes with `minedraft`, and call each server where vLLM would listen.

Each model is a shrunken copy of a published config, with random weights, and 8 tensor-parallel ranks become 2. The
folder must hold those configs as NAME.json, and Llama 3.1's chat template as llama-3.1.jinja. Port 8000 must be free.
The exit status is 1 unless each line answers, or is refused by the name of a flag that is expected to be.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import transformers

from check_configs import answers
from support import shrunken
from support.servers import MINEDRAFT


class Command(NamedTuple):
    page: str  # in vllm-project/vllm under docs/, or in vllm-project/recipes
    config: str
    flags: str
    refused: str | None = None


URL = "http://localhost:8000/v1"
API_KEY = "token-abc123"
DRAFTER = "Qwen--Qwen3-0.6B"
TEMPLATE = "examples/tool_chat_template_llama3.1_json.jinja"
CONFIG_FILE = "GPT-OSS_Hopper.yaml"
CONFIG_VALUES = {
    "async-scheduling": "true",
    "no-enable-prefix-caching": "true",
    "max-cudagraph-capture-size": 2048,
    "max-num-batched-tokens": 8192,
    "stream-interval": 20,
}
COMMANDS = (
    Command("openai_compatible_server.md", "llama-3.1-8b-instruct", f"--dtype auto --api-key {API_KEY}"),
    Command(
        "tool_calling.md",
        "llama-3.1-8b-instruct",
        f"--enable-auto-tool-choice --tool-call-parser llama3_json --chat-template {TEMPLATE}",
    ),
    Command("reasoning_outputs.md", "qwen2.5-7b-instruct", "--reasoning-parser deepseek_r1"),
    Command(
        "reasoning_outputs.md",
        "Qwen--Qwen3-8B",
        """--reasoning-parser qwen3 --default-chat-template-kwargs '{"enable_thinking": false}'""",
    ),
    Command(  # the page's host is 0.0.0.0, and a check should not open a port to other machines
        "draft_model.md",
        "Qwen--Qwen3-8B",
        "--host 127.0.0.1 --port 8000 --seed 42 -tp 1 --max-model-len 2048 --gpu-memory-utilization 0.8 "
        f"""--speculative-config '{{"model": "{DRAFTER}", "num_speculative_tokens": 5, "method": "draft_model"}}'""",
    ),
    Command(
        "Qwen3.5.md",
        "Qwen--Qwen3.5-35B-A3B",
        "--tensor-parallel-size 2 --language-model-only --reasoning-parser qwen3 --enable-prefix-caching",
    ),
    Command(
        "Qwen3-Coder-480B-A35B.md",
        "Qwen--Qwen3-30B-A3B",
        "--max-model-len 32000 --enable-expert-parallel --tensor-parallel-size 2 --enable-auto-tool-choice "
        "--tool-call-parser qwen3_coder",
    ),
    Command(
        "DeepSeek-V3.md",
        "deepseek-ai--DeepSeek-V3",
        "--trust-remote-code --tensor-parallel-size 2 --enable-expert-parallel",
    ),
    Command(
        "DeepSeek-V3.md",
        "deepseek-ai--DeepSeek-V3",
        "--trust-remote-code --data-parallel-size 2 --enable-expert-parallel",
        refused="--data-parallel-size",
    ),
    Command(
        "Kimi-K2-Think.md",
        "moonshotai--Kimi-K2-Instruct",
        "--tensor-parallel-size 2 --enable-auto-tool-choice --tool-call-parser kimi_k2 --reasoning-parser kimi_k2 "
        "--trust-remote-code",
    ),
    Command("GPT-OSS.md", "openai--gpt-oss-20b", "--async-scheduling"),
    Command("GPT-OSS.md", "openai--gpt-oss-20b", f"--config {CONFIG_FILE} --tensor-parallel-size 1"),
)


def write_files(published, folder):
    """Writes every model and file that the commands name."""
    for name in {DRAFTER, *(command.config for command in COMMANDS)}:
        (config,) = published.rglob(f"{name}.json")
        shrunken.add_weights(shrunken.write_configs(config, folder / name, shrunken.shrink))
    (template,) = published.rglob("llama-3.1.jinja")
    (folder / TEMPLATE).parent.mkdir()
    shutil.copyfile(template, folder / TEMPLATE)
    (folder / CONFIG_FILE).write_text("".join(f"{name}: {value}\n" for name, value in CONFIG_VALUES.items()))


def run(command, folder):
    """Returns whether the server answered, and its log."""
    with tempfile.TemporaryFile("w+") as log:
        line = [*MINEDRAFT, "serve", command.config, *shlex.split(command.flags)]
        with subprocess.Popen(line, cwd=folder, stdout=subprocess.PIPE, stderr=log, text=True) as server:
            try:
                answered = bool(server.stdout.readline()) and answers(URL, command.config, API_KEY)
            finally:
                server.terminate()
        log.seek(0)
        return answered, log.read()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    wrong = 0
    with tempfile.TemporaryDirectory() as scratch:
        write_files(arguments.folder, Path(scratch))
        for command in COMMANDS:
            answered, log = run(command, scratch)
            right = not answered and command.refused in log if command.refused else answered
            result = "WRONG" if not right else "answers" if answered else "refused"
            print(f"{result:<9}{command.page}: {command.config} {command.flags}", flush=True)
            if not answered:
                print(log, flush=True)
            wrong += not right
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
