"""The seeded requests whose output is stored. The release and the present code both run this file."""

from compatibility.models import EOS

FAMILIES = ("llama", "gemma3")
DTYPES = ("float32", "bfloat16", "float16")
KERNELS = ("avx2", "avx512_emulated")

_PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 1.1, "frequency_penalty": 0.9}
_FILTERS = {"top_k": 24, "top_p": 0.8, "min_p": 0.08}
_GRAMMAR = {"structured_outputs": {"regex": "[a-d]{4,8}-[0-3]{4,8}"}}
# Penalties matter only where tokens repeat. This bias makes three tokens likely enough to.
_REPEATS = {"logit_bias": {10: 13, 20: 13, 30: 13}}

# The temperature is 1 unless a request says otherwise.
REQUESTS = {
    "greedy": {"temperature": 0},
    "sampled": {},
    "temperature": {"temperature": 0.6, "seed": 2**63 + 5},
    "top_k": {"temperature": 2, "top_k": 4, "seed": -7},
    "large top_k": {"temperature": 30, "top_k": 1500},
    "top_p": {"top_p": 0.5},
    "top_p of hundreds": {"temperature": 3, "top_p": 0.5},
    "top_p of thousands": {"temperature": 30, "top_p": 0.7},
    "min_p": {"temperature": 2, "min_p": 0.3},
    "filters": {"temperature": 1.7, **_FILTERS},
    "logit_bias": {"logit_bias": {10: 12, 20: 100, 30: 99.5, 40: -100}},
    "repetition_penalty": {"temperature": 0, "repetition_penalty": 1.8, **_REPEATS},
    "presence_penalty": {"presence_penalty": 2, "logit_bias": dict.fromkeys(range(10, 26), 30)},
    "frequency_penalty": {"frequency_penalty": 1.5, **_REPEATS},
    "negative penalties": {"repetition_penalty": 0.5, "presence_penalty": -2, "frequency_penalty": -1},
    "min_tokens": {"min_tokens": 5, "logit_bias": {EOS: 100}},
    "n": {"n": 3, "top_p": 0.95, **_PENALTIES, **_REPEATS},
    "grammar": _GRAMMAR,
    "greedy grammar": {"temperature": 0, **_GRAMMAR, **_PENALTIES},
    "greedy logprobs": {"temperature": 0, "logprobs": 3, "max_tokens": 6},
    "logprob of the sampled token": {"temperature": 2, "logprobs": 0, "max_tokens": 6},
    "all but a grammar": {"temperature": 1.5, "min_tokens": 4, "logprobs": 3, **_FILTERS, **_PENALTIES, **_REPEATS},
    "all": {"n": 2, "min_tokens": 2, "logprobs": 3, **_FILTERS, **_PENALTIES, **_REPEATS, **_GRAMMAR},
}


def generate(harness):
    """Submits all the requests together. Returns the ids of each choice, and the logprobs of the first, by request."""
    answers = {}
    for index, (name, parameters) in enumerate(REQUESTS.items()):
        prompt = [10, *(4 + (37 * index + 11 * position) % 250 for position in range(6 + index % 7))]
        answers[name] = harness.submit(prompt, **{"temperature": 1, "seed": index, "max_tokens": 12, **parameters})
    harness.finish()
    return {
        name: {
            "ids": [answer.ids_of(choice) for choice in range(REQUESTS[name].get("n", 1))],
            "logprobs": [[list(each.ids), list(each.ranks), list(each.logprobs)] for each in answer.logprobs],
        }
        for name, answer in answers.items()
    }
