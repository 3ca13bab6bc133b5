#!/usr/bin/env python3
"""Compare `minedraft check` with real serving, for each NAME.json under a folder of published configs.

Each config is checked as it is. Then a shrunken copy with random weights is checked, loaded to measure its memory, and
served. A head drafts for the first target that `check` accepts it for. The exit status is 1 if `check` is ever wrong.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

import openai
import transformers

from minedraft.checkpoints.head_formats import detect_method
from minedraft.checkpoints.workers import read_drafter
from minedraft.drafters.loader import load_drafter
from minedraft.errors import StartupError
from minedraft.launch.assessment import assess
from minedraft.launch.preflight import resolve
from minedraft.runtime.backends.cpu.quant_cache import FOLDER_VARIABLE
from minedraft.runtime.loader import load_model
from support import models, shrunken
from support.resident import load_measured
from support.servers import MINEDRAFT, deployment

# A small cache and small passes, so that nearly all of a worker's memory is weights.
FLAGS = ("--target-device", "cpu", "--max-model-len", 64, "--num-kv-blocks", 8, "--draft-num-kv-blocks", 8)
FLAGS += ("--max-num-seqs", 1, "--max-num-batched-tokens", 32)
TOLERANCE = 0.1


def flags_for(target, head=None):
    return [*map(str, ("--model", target, *FLAGS, *(("--draft-model", head, "--mode", "sequential") if head else ())))]


def check(*folders):
    """The assessment of the head if there is one, or else of the target. A refusal is returned as its message."""
    try:
        result = assess(deployment(*flags_for(*folders)))
    except StartupError as error:
        return str(error)
    return result.drafter or result.target


def serve(*folders):
    """Starts `minedraft serve` and asks it for some tokens. Returns whether it gave them, and its log."""
    with tempfile.TemporaryFile("w+") as log:
        command = [*MINEDRAFT, "serve", *flags_for(*folders), "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server:
            try:
                answered = bool(ready := server.stdout.readline()) and answers(ready.split()[2], str(folders[0]))
            finally:
                server.terminate()
        log.seek(0)
        return answered, log.read()


def answers(url, model, api_key="none"):
    with openai.OpenAI(base_url=url, api_key=api_key) as client:
        answer = client.chat.completions.create(
            model=model, messages=[{"role": "user", "content": "Hi"}], max_tokens=8, extra_body={"ignore_eos": True}
        )
    return answer.usage.completion_tokens == 8


def measure(*folders):
    """Loads the last of the folders in this process. Returns its memory, and the bytes in its cache for each token."""
    wanted = resolve(deployment(*flags_for(*folders)))
    model, size = load_measured(
        lambda: load_drafter(wanted.drafter).model if wanted.drafter else load_model(wanted.verifier)
    )
    layers = (each for each in model.kv_cache if not (each.borrowed or each.recurrent))
    block = sum(each.keys[0].nbytes + (0 if each.latent else each.values[0].nbytes) for each in layers)
    return size, block // model.info.block_size


def compare(files, scratch, serving):
    """Returns whether `check` is right about a target, or a target and its head, and a line that says why."""
    published = check(*(scratch / "published" / file.stem for file in files))
    with tempfile.TemporaryDirectory(dir=scratch) as temporary:
        folders = [shrunken.write_configs(file, Path(temporary, file.stem), shrunken.shrink) for file in files]
        predicted = check(*folders)
        if isinstance(published, str) != isinstance(predicted, str):
            return False, f"shrinking changed the answer: {published} | {predicted}"
        models.byte_tokenizer().save_pretrained(folders[0])
        if isinstance(predicted, str):
            return not serving or predicted in serve(*folders)[1], f"refused: {predicted.rpartition(': ')[2]}"
        shrunken.add_weights(folders[0])
        if folders[1:]:
            pair = deployment(*flags_for(*folders), "--speculative-config.method", predicted.path.split()[0])
            shrunken.add_head_weights(folders[1], read_drafter(pair.drafter, pair.verifier, weights=False).head)
        size, per_token = measure(*folders)
        error = (predicted.weight_bytes + predicted.state_bytes_per_sequence) / size - 1
        line = f"{published.path}, {published.weight_bytes / 1e9:.1f} GB in {published.precision}. "
        line += f"The copy takes {size / 1e6:.0f} MB, and the estimate is off by {error:+.1%}."
        if per_token != predicted.kv_bytes_per_token:
            return False, f"{line} A token takes {per_token} bytes, not {predicted.kv_bytes_per_token}."
        if serving:
            answered, log = serve(*folders)
            if not answered or f"{predicted.path} on {predicted.kernels}" not in log:
                return False, f"{line} The server disagrees:\n{log}"
        return abs(error) <= TOLERANCE, line


def is_head(file):
    config = json.loads(file.read_text())
    return bool(detect_method(config)) or config.get("num_hidden_layers") == 1


def target_for(head, targets, published):
    """The first target that the head is accepted for, or any target if its kind of head is not supported."""
    for target in targets:
        result = check(published / target.stem, published / head.stem)
        if not isinstance(result, str) or "head, which is not supported" in result:
            return target
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only the configs that match one of these globs")
    parser.add_argument("--no-serve", action="store_true", help="start no servers, which take most of the time")
    arguments = parser.parse_args()
    os.environ[FOLDER_VARIABLE] = ""  # caches no quantised drafter
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    files = [each for each in sorted(arguments.folder.rglob("*.json")) if not each.stem.endswith(".hf_quant_config")]
    targets, wrong = [file for file in files if not is_head(file)], 0
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        for file in files:
            shrunken.write_configs(file, scratch / "published" / file.stem)
        for file in sorted(files, key=is_head):
            if arguments.names and not any(fnmatchcase(file.stem, name) for name in arguments.names):
                continue
            if is_head(file) and not (target := target_for(file, targets, scratch / "published")):
                print(f"skipped  {file.stem}: the folder has no target for it")
                continue
            try:
                right, line = compare([target, file] if is_head(file) else [file], scratch, not arguments.no_serve)
            except Exception as error:
                right, line = False, repr(error)
            print(f"{'right' if right else 'WRONG':<9}{file.stem}: {line}", flush=True)
            wrong += not right
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
