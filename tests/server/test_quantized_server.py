"""A quantised target through a real server."""

import shutil

import pytest

from minedraft.checkpoints.hub import fetch
from minedraft.runtime.backends.cpu.build import supported_instruction_sets
from support import formats, gguf_files, models
from support.engines import Harness, load_worker
from support.oracle import Oracle
from support.servers import minedraft

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not supported_instruction_sets(), reason="this CPU has no AVX2")]


def test_generate_gives_the_quantised_models_own_tokens(tiny_folders, tiny_oracle):
    prompt = tiny_oracle.chat("Hi")
    plain = Harness(load_worker(tiny_folders[0], quantization="int4", block_size=16))
    expected = plain.generate(prompt, max_tokens=24, ignore_eos=True).ids
    assert expected != tiny_oracle.greedy(prompt, 24)

    models = ("--model", tiny_folders[0], "-q", "int4", "--target-device", "cpu")
    drafter = ("--draft-model", tiny_folders[1], "--draft-dtype", "int4", "--draft-vocab-size", 200)
    result = minedraft("generate", "Hi", *models, *drafter, "--mode", "sequential", "--max-tokens", 24, "--ignore-eos")
    assert result.stdout == tiny_oracle.decode(expected).replace("\r", "\n") + "\n", result.stderr
    assert "verifier: loading int4 weights" in result.stderr and "drafter: loading int4 weights" in result.stderr


def test_bench_gives_each_mode_the_k_that_serve_would(tiny_folders):
    pair = ("--model", tiny_folders[0], "-q", "int8", "--target-device", "cpu", "--draft-model", tiny_folders[1])
    workload = ("--repeats", 1, "--num-prompts", 1, "--output-tokens", 8)
    result = minedraft("bench", *pair, *workload, "--cases", "auto@1,auto:2@1,sequential@1")
    assert all(each in result.stdout for each in ("auto k≤8", "auto k≤2", "sequential k=5")), result.stderr


def test_a_gguf_file_with_an_fp8_drafter_gives_the_tokens_of_its_dequantised_weights(tmp_path):
    model = models.tiny_model(models.tiny_config(intermediate_size=96, vocab_size=models.VOCAB_SIZE + 1))
    path = gguf_files.write_gguf(model, tmp_path / "tiny.gguf", "Q4_0")
    dequantised, tokenizer = models.save(model, tmp_path / "dequantised"), models.byte_tokenizer()
    tokenizer.add_tokens(["ab"])  # the one merge that a GGUF file must have
    tokenizer.save_pretrained(dequantised)
    oracle = Oracle(dequantised)
    drafter, _ = formats.quantise_folder(dequantised, tmp_path, "fp8-block")

    pair = ("--model", path, "--dtype", "float32", "--target-device", "cpu", "--draft-model", drafter)
    result = minedraft("generate", "Hi", *pair, "--mode", "parallel", "--max-tokens", 24, "--ignore-eos")
    shutil.rmtree(fetch(path))  # the file's folder in the user's cache
    assert result.stdout == oracle.decode(oracle.greedy(oracle.chat("Hi"), 24)).replace("\r", "\n") + "\n", (
        result.stderr
    )
