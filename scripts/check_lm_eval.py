#!/usr/bin/env python3
"""Check that lm-eval scores a model through the gateway as it does with its own transformers backend.

lm-eval is not among this project's dependencies, so give it an environment of its own:

    python3 -m venv /tmp/lm-eval && /tmp/lm-eval/bin/pip install 'lm-eval[api,hf]'
    minedraft serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --max-model-len 256 &
    /tmp/lm-eval/bin/python scripts/check_lm_eval.py http://127.0.0.1:8000

One task is multiple choice, with model-written questions. The other is the perplexity of the start of some pages of
this project's manual, which takes several windows if the context is short. It exits with 1 if a result differs.
"""

import argparse
import json
import tempfile
import urllib.request
from pathlib import Path
from typing import Any

import lm_eval

TOLERANCE = 1e-3  # absolute for a log-likelihood, and relative for a metric

_QUESTIONS = [  # the first choice is the right one
    ("The capital of France is", ["Paris", "a city in the south of Spain", "Berlin"]),
    ("At sea level, water boils at", ["100 °C", "12 °C", "midnight"]),
    ("In Python, a function is defined with the keyword", ["def", "fn", "function"]),
    ("The owl emoji is", ["🦉", "🐟", "猫"]),
    ("Two plus two equals", ["four", "five", "twenty-two"]),
    ("Roses are red,\nviolets are", ["blue", "loud", "made of iron\nand steel"]),
    ("„Guten Morgen“ is a greeting in", ["German", "Portuguese", "Japanese"]),
    ("The largest planet of the solar system is", ["Jupiter", "Mercury", "the Moon"]),
]
_PAGES = [
    (Path(__file__).parents[1] / "docs" / f"{name}.md").read_text("utf-8")[:1500]
    for name in ("architecture", "operations", "drafters")
]


def tasks(folder: Path) -> list[dict[str, Any]]:
    """Writes each task's documents into `folder`, and returns lm-eval's configs."""

    def task(name: str, documents: list[dict[str, Any]], metrics: list[str], **config: Any) -> dict[str, Any]:
        (file := folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, documents)))
        source = {"data_files": {"test": str(file)}, "cache_dir": str(folder)}
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        return common | {"metric_list": [{"metric": metric} for metric in metrics], **config}

    questions = [{"question": question, "choices": choices, "label": 0} for question, choices in _QUESTIONS]
    pages = [{"text": text} for text in _PAGES]
    choice = {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "label"}
    rolling = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    return [
        task("questions", questions, ["acc", "acc_norm"], output_type="multiple_choice", **choice),
        task("manual", pages, ["word_perplexity", "byte_perplexity", "bits_per_byte"], **rolling),
    ]


def evaluate(backend: str, **options: Any) -> tuple[dict[str, float], list[float]]:
    """Returns the metrics by name, and the log-likelihood of each choice and page."""
    with tempfile.TemporaryDirectory() as folder:
        output = lm_eval.simple_evaluate(backend, options, tasks(Path(folder)), bootstrap_iters=0)
    metrics = {
        name.removesuffix(",none"): value
        for results in output["results"].values()
        for name, value in results.items()
        if name.endswith(",none") and isinstance(value, float)
    }
    answers = [each for samples in output["samples"].values() for row in samples for each in row["filtered_resps"]]
    return metrics, [answer if isinstance(answer, float) else answer[0] for answer in answers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="the gateway's address, without /v1")
    url = parser.parse_args().url.rstrip("/")
    with urllib.request.urlopen(f"{url}/v1/models") as response:
        served = json.load(response)["data"][0]
    model, context = served["id"], served["max_model_len"]
    # lm-eval's API backend keeps two tokens of the context free, so its windows are that much shorter.
    expected, expected_scores = evaluate("hf", pretrained=model, dtype="float32", device="cpu", max_length=context - 2)
    passed = True
    for tokenizer in ("huggingface", "remote"):
        options = {"model": model, "base_url": f"{url}/v1/completions", "max_length": context}
        metrics, scores = evaluate("local-completions", tokenizer_backend=tokenizer, **options)
        worst = max(abs(score - other) for score, other in zip(scores, expected_scores, strict=True))
        print(f"tokenizer_backend={tokenizer}: {len(scores)} log-likelihoods differ by at most {worst:.1e}")
        for name, value in expected.items():
            print(f"  {name}: {metrics[name]:.6f}, and {value:.6f} with transformers")
            passed &= abs(metrics[name] - value) <= TOLERANCE * abs(value)
        passed &= worst <= TOLERANCE
    if not passed:
        raise SystemExit("The results differ.")


if __name__ == "__main__":
    main()
