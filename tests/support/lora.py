"""Random LoRA adapters written by PEFT, and PEFT's own model as their oracle."""

import copy
import warnings

import peft
import torch
from safetensors.torch import save_file

from support.engines import Harness
from support.oracle import Oracle

PROMPT = list(range(10, 47))
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 24}
SCORED = {"prompt_logprobs": 0, "logprobs": 0, "max_tokens": 6, "ignore_eos": True}
EVERY_LINEAR = {"target_modules": "all-linear", "r": 8, "lora_alpha": 16}
# Only some parts of the merged layers, in ranks that fill no tile, and with the vocabulary's two layers.
MIXED = {
    "target_modules": ["q_proj", "v_proj", "up_proj", "embed_tokens", "lm_head"],
    "r": 3,
    "lora_alpha": 2,
    "use_rslora": True,
    "rank_pattern": {"v_proj": 21},
    "alpha_pattern": {r"layers\.1\..*": 5},
}


def save_adapter(base, folder, options, seed=0):
    """Saves an adapter for the model of the oracle `base`, and returns an oracle with that adapter."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):  # about tied embeddings, and saving them
        model = peft.get_peft_model(copy.deepcopy(base.model), peft.LoraConfig(task_type="CAUSAL_LM", **options))
        for name, parameter in model.requires_grad_(False).named_parameters():
            if "lora_" in name:
                parameter.normal_(std=0.1)
        model.save_pretrained(folder)
    return _oracle_with(base, model, folder)


def save_mixtral_adapter(base, folder, rank=3):
    """Saves an adapter with tensors for each expert and for the router. Returns its folder, and its oracle."""
    config, tensors = base.model.config, {}
    hidden, inner, count = config.hidden_size, config.intermediate_size, config.num_local_experts
    shapes = {"w1": (inner, hidden), "w3": (inner, hidden), "w2": (hidden, inner)}
    layers = {f"experts.{index}.{kind}": shape for index in range(count) for kind, shape in shapes.items()}
    torch.manual_seed(0)
    for index in range(config.num_hidden_layers):
        for name, (outputs, inputs) in (layers | {"gate": (count, hidden)}).items():
            path = f"base_model.model.model.layers.{index}.block_sparse_moe.{name}"
            tensors[f"{path}.lora_A.weight"] = torch.randn(rank, inputs) / 10
            tensors[f"{path}.lora_B.weight"] = torch.randn(outputs, rank) / 10
    peft.LoraConfig(task_type="CAUSAL_LM", r=rank, target_modules=[*shapes, "gate"]).save_pretrained(folder)
    save_file(tensors, folder / "adapter_model.safetensors")
    model = peft.PeftModel.from_pretrained(copy.deepcopy(base.model), folder).requires_grad_(False)
    return str(folder), _oracle_with(base, model, folder)


def _oracle_with(base, model, folder):
    oracle = copy.copy(base)
    oracle.model, oracle._greedy, oracle.folder = model.eval(), {}, str(folder)
    return oracle


def save_adapters(base, folder, **options_by_name):
    """Returns the worker's `lora_modules`, and the oracles by adapter name. The name None has the base model."""
    base = Oracle(base) if isinstance(base, str) else base
    oracles = {
        name: save_adapter(base, folder / name, options, seed)
        for seed, (name, options) in enumerate((options_by_name or {"all": EVERY_LINEAR, "mixed": MIXED}).items())
    }
    return {name: oracle.folder for name, oracle in oracles.items()}, {None: base, **oracles}


def scores(answer):
    """The logprobs of the prompt's tokens and of the output's."""
    return [each.logprobs[0] for each in (*answer.request.prompt_logprobs, *answer.logprobs)]


def assert_scores_match(worker, oracles, tolerance=1e-3, prompt=PROMPT, count=6):
    """Scores a prompt and its answer with every adapter and with none, all at once."""
    harness, asked = Harness(worker, **SMALL), SCORED | {"max_tokens": count}
    answers = {name: harness.submit(prompt, lora_name=name, **asked) for name in oracles}
    harness.finish()
    for name, answer in answers.items():
        tokens = prompt[1:] + answer.ids
        expected = oracles[name].logits(prompt[:1], tokens).log_softmax(1)[range(len(tokens)), tokens]
        assert float((torch.tensor(scores(answer)) - expected).abs().mean()) < tolerance, name


def assert_follows_the_oracles(harness, oracles, prompt, count=12, **parameters):
    """Runs the prompt with every adapter and with none, all at once, and returns the answers by adapter."""
    answers = {
        name: harness.submit(prompt, lora_name=name, max_tokens=count, ignore_eos=True, **parameters)
        for name in oracles
    }
    harness.finish()
    for name, answer in answers.items():
        assert answer.error is None and len(answer.ids) == count
        oracles[name].check(prompt, answer.ids, margin=1e-3, **parameters)
    assert len({tuple(answer.ids) for answer in answers.values()}) == len(oracles)
    return answers
