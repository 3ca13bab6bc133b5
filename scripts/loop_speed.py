#!/usr/bin/env python3
"""Time the orchestrator's own work for each step, through a real server, from 16 to 256 requests.

That work does not depend on the model's size, so the model is a tiny random one with a real tokenizer.
"""

import sys
import tempfile

from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from minedraft.cli.main import main
from minedraft.settings import DEFAULT_DRAFT_MODEL

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = AutoTokenizer.from_pretrained(DEFAULT_DRAFT_MODEL)
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
        LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        flags = "--modes sequential,parallel,auto -k 3 --concurrency 16,64,256 --max-num-batched-tokens 2048"
        sys.exit(main(["bench", "--model", folder, "--draft-model", folder, *flags.split(), *sys.argv[1:]]))
