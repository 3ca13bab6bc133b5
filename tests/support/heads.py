"""Tiny random heads in each published format, and the draft logits that an independent implementation gives for them.

Each weight is generated from its name, so a stored case needs only a config, shapes and the expected logits.
fixtures/make_heads.py stores the cases whose implementation cannot be installed here. The others run in transformers.
"""

import copy
import functools
import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from minedraft.runtime.backends.noise import gumbel_noise
from support import models, multimodal, sparse
from support.engines import Harness

FIXTURES = Path(__file__).parents[1] / "fixtures"
VOCAB_SIZE, HIDDEN, LAYERS, K, OUTPUT = 32, 32, 8, 3, 11
SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": HIDDEN, "intermediate_size": 24, "max_position_embeddings": 256}
# At this temperature even a random head's drafts are often accepted.
TEMPERATURE = 3.0
# The lengths differ by more than OUTPUT, so a position identifies its sequence.
PROMPTS = [[4 + (7 * index + length) % 28 for index in range(length)] for length in (3, 17, 31)]
FROM_TRANSFORMERS = (
    *("dflash, transformers", "glm4_moe", "ernie4_5_moe", "deepseek_v3", "qwen3.5", "qwen3.5 moe"),
    *("gemma4", "gemma4, clustered"),
)


def weight(name, shape):
    """A random tensor seeded by its name. Norms and biases are random too."""
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    if name in ("d2t", "t2d"):  # the reduced vocabulary lacks every fourth token
        kept = torch.arange(VOCAB_SIZE) % 4 != 1
        return kept if name == "t2d" else kept.nonzero()[:, 0] - torch.arange(shape[0])
    if name.endswith("token_ordering"):
        return torch.from_numpy(rng.permutation(shape[0]))
    values = torch.from_numpy(rng.standard_normal(shape)).float()
    if len(shape) == 1:
        return values * 0.2 + (not name.endswith("bias"))
    return (
        values
        if name.endswith("embed_tokens.weight") and shape[1] == HIDDEN
        else values * (2 if "lm_head" in name else 1) / shape[-1] ** 0.5
    )


def with_named_weights(model, salt=""):
    """Fills the model's tensors by `weight`. `salt` makes them differ from another model's of the same names."""
    model.eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        tensor.copy_(weight(name if name in ("d2t", "t2d") else salt + name, tuple(tensor.shape)))
    return model


def target_model(family="llama", **changes):
    config = models.tiny_config(family, **{**SIZES, "num_hidden_layers": LAYERS, **changes})
    return with_named_weights(
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"), "target."
    )


def sample(logits, seed, position):
    return int((logits / TEMPERATURE + gumbel_noise(torch.tensor([[seed, 0, position, 0]]), len(logits))[0]).argmax())


def expected_drafts(target, draft):
    """Decodes PROMPTS with `target`, and records K drafts at each position.

    `draft(tokens, drafts)` returns the next draft's logits and its confidence, or NaN if the head predicts none.
    The result is [position of the last committed token, depth, the logits and then the confidence].
    """
    expected = torch.full((len(PROMPTS[-1]) + OUTPUT, K, VOCAB_SIZE + 1), torch.nan)
    for seed, prompt in enumerate(PROMPTS):
        tokens = list(prompt)
        for _ in range(OUTPUT - 2):
            tokens.append(sample(target(torch.tensor([tokens])).logits[0, -1], seed, len(tokens)))
            drafts = []
            for row in expected[len(tokens) - 1]:
                row[:-1], row[-1] = draft(tokens, drafts)
                drafts.append(sample(row[:-1], seed, len(tokens) + len(drafts)))
    return expected


def cached_by_tokens(function):
    """Turns a function of a [1, tokens] tensor into a cached function of a list of tokens."""
    cached = functools.cache(lambda tokens: function(torch.tensor([tokens])))
    return lambda tokens: cached(tuple(tokens))


def target_hidden_states(target, **options):
    """A function from a list of tokens to transformers' hidden states for all but the last."""
    return cached_by_tokens(lambda tokens: target(tokens[:, :-1], output_hidden_states=True, **options).hidden_states)


def autoregressive_drafter(target, layer, head):
    """A `draft` function that reruns `layer(hidden_states, tokens)` over the whole sequence for each draft."""
    states = target_hidden_states(target)

    def draft(tokens, drafts):
        hidden_states = states(tokens)[-1]
        for depth in range(len(drafts) + 1):
            last = layer(hidden_states, torch.tensor([tokens[1:] + drafts[:depth]]))[:, -1:]
            hidden_states = torch.cat([hidden_states, last], dim=1)
        return head(last)[0, 0], torch.nan

    return draft


@dataclass
class Case:
    target: str
    head: str
    expected: object  # a function that returns `expected_drafts`, which not every test needs
    method: str = "auto"


@functools.cache
def stored():
    return json.loads((FIXTURES / "heads.json").read_text())


def names():
    return [*stored(), *FROM_TRANSFORMERS]


def build(name, folder):
    """Saves the named case's target and head under `folder`."""
    if name in FROM_TRANSFORMERS:
        return {"dflas": _muse, "gemma": _gemma, "qwen3": qwen_mtp}.get(name[:5], _native_mtp)(name, folder)
    case, head = stored()[name], folder / "head"
    head.mkdir()
    tensors = {key: weight(source, tuple(shape)) for key, (source, *shape) in case["tensors"].items()}
    if case["file"].endswith(".bin"):
        torch.save(tensors, head / case["file"])
    else:
        save_file(tensors, head / case["file"])
    (head / "config.json").write_text(json.dumps(case["config"]))
    target = models.save(target_model(), folder / "target")
    return Case(target, str(head), lambda: torch.from_numpy(np.load(FIXTURES / "heads.npz")[name]))


def _muse(_name, folder):
    target = target_model()
    layers = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = transformers.MuseGlimmerAssistantConfig(
        hidden_size=HIDDEN,
        intermediate_size=24,
        sliding_window=3,
        block_size=5,
        mask_token_id=1,
        target_layer_ids=[0, 4],
        **layers,
        **ids,
    )
    head, states = with_named_weights(transformers.MuseGlimmerAssistantModel(config)), target_hidden_states(target)
    head.save_pretrained(folder / "head")

    def draft(tokens, drafts):
        context = torch.cat([states(tokens)[layer + 1] for layer in config.target_layer_ids], dim=-1)
        block = target.model.embed_tokens(torch.tensor([[tokens[-1], 1, 1, 1, 1]]))
        cache = transformers.cache_utils.DFlashCache(config=config)
        cache.set_previous_accepted_tokens(context.shape[1])
        hidden = head(noise_embeds=block, context_hidden_states=context, cache=cache).last_hidden_state
        return target.lm_head(hidden)[0, 1 + len(drafts)], torch.nan

    return Case(models.save(target, folder / "target"), str(folder / "head"), lambda: expected_drafts(target, draft))


def _native_mtp(family, folder):
    """Adds an MTP layer to a saved target, with the shapes of one of its decoder layers and the published names."""
    glm = family != "ernie4_5_moe"  # DeepSeek-V3 has GLM's names
    sizes = {"glm4_moe": models.GLM, "ernie4_5_moe": models.ERNIE, "deepseek_v3": sparse.DEEPSEEK}[family]
    sizes = {**sizes, "num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    models.save(target_model(family, **sizes), folder)
    tensors = load_file(folder / "model.safetensors")
    source, layer = ("model.layers.1.", "model.layers.2.") if glm else ("model.layers.0.", "model.mtp_block.0.")
    shapes = {
        layer + key.removeprefix(source): tuple(each.shape) for key, each in tensors.items() if key.startswith(source)
    }
    norms = (
        [layer + part for part in ("enorm", "hnorm", "shared_head.norm")]
        if glm
        else ["model.mtp_emb_norm.0", "model.mtp_hidden_norm.0"]
    )
    shapes |= {f"{norm}.weight": (HIDDEN,) for norm in norms}
    shapes[f"{layer}eh_proj.weight" if glm else "model.mtp_linear_proj.0.weight"] = (HIDDEN, 2 * HIDDEN)
    save_file(
        tensors | {key: weight(key, shape) for key, shape in shapes.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )

    def expected():
        from transformers.cache_utils import MtpCache
        from transformers.modeling_layers import MtpModel

        target = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").requires_grad_(
            False
        )
        if glm:  # transformers knows the layer's number only for the published sizes
            target._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
        mtp = MtpModel.from_pretrained(target).requires_grad_(False)

        def layer(hidden_states, tokens):
            positions = torch.arange(tokens.shape[1])[None] + 1
            return mtp.forward_layer(0, hidden_states, positions, MtpCache(config=mtp.config), input_ids=tokens)

        return expected_drafts(target, autoregressive_drafter(target, layer, target.lm_head))

    return Case(str(folder), str(folder), expected, "mtp")


def qwen_mtp(name, folder):
    """Saves a multimodal Qwen3.5 with an MTP layer. transformers has no such layer, so its modules are joined here."""
    target = multimodal.tiny_wrapper(name, **SIZES)
    models.save(target, folder)
    text = target.model.language_model
    norms = {key: copy.deepcopy(text.norm) for key in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    projection = torch.nn.Linear(2 * HIDDEN, HIDDEN, bias=False)
    mtp = torch.nn.ModuleDict({**norms, "fc": projection, "layers": copy.deepcopy(text.layers[2:3])})
    tensors = {f"mtp.{key}": each for key, each in with_named_weights(mtp).state_dict().items()}
    if "moe" in name:  # published MTP layers have their experts one by one
        gate_up, down = (tensors.pop(f"mtp.layers.0.mlp.experts.{part}_proj") for part in ("gate_up", "down"))
        for part, stacked in zip(("gate", "up", "down"), (*gate_up.chunk(2, dim=1), down), strict=True):
            tensors |= {f"mtp.layers.0.mlp.experts.{e}.{part}_proj.weight": x.clone() for e, x in enumerate(stacked)}
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors", {"format": "pt"})

    def layer(hidden_states, tokens):
        normed = mtp.pre_fc_norm_embedding(text.embed_tokens(tokens)), mtp.pre_fc_norm_hidden(hidden_states)
        x, count = mtp.fc(torch.cat(normed, dim=-1)), tokens.shape[1]
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        return mtp.norm(mtp.layers[0](x, text.rotary_emb(x, torch.arange(count)[None]), mask))

    draft = autoregressive_drafter(target, layer, target.lm_head)
    return Case(str(folder), str(folder), lambda: expected_drafts(target, draft), "mtp")


def _gemma(name, folder):
    target = target_model("gemma4_text", **models.GEMMA4 | {"vocab_size_per_layer_input": VOCAB_SIZE})
    assistant = {"hidden_size": 16, "num_hidden_layers": 2, "layer_types": models.GEMMA4["layer_types"][:2]}
    assistant |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    clustered = name.endswith("clustered")
    config = transformers.Gemma4AssistantConfig(
        text_config=models.tiny_config("gemma4_text", **SIZES | models.GEMMA4 | assistant),
        backbone_hidden_size=HIDDEN,
        use_ordered_embeddings=clustered,
        num_centroids=8,
        centroid_intermediate_top_k=6,
    )
    head = with_named_weights(transformers.Gemma4AssistantForCausalLM(config))
    head.save_pretrained(folder / "head")
    target_outputs = cached_by_tokens(
        lambda tokens: target(tokens[:, :-1], output_hidden_states=True, return_shared_kv_states=True)
    )

    def draft(tokens, drafts):
        hidden_state, kv = target_outputs(tokens).hidden_states[-1][:, -1:], target_outputs(tokens).shared_kv_states
        for token in (tokens[-1], *drafts):
            embedded = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), hidden_state], dim=-1)
            output = head(inputs_embeds=embedded, position_ids=torch.tensor([[len(tokens) - 1]]), shared_kv_states=kv)
            hidden_state, logits = output.last_hidden_state, output.logits[0, 0]
        # It fills the clusters that it did not choose with a value below all others.
        return logits.masked_fill(logits == logits.min(), -torch.inf) if clustered else logits, torch.nan

    return Case(models.save(target, folder / "target"), str(folder / "head"), lambda: expected_drafts(target, draft))


def run(pair, mode="parallel", **settings):
    """Generates from the three prompts at once, with chunked prefill."""
    harness = Harness(*pair, mode, K, **{"max_num_seqs": 4, "max_num_batched_tokens": 16, **settings})
    answers = [
        harness.submit(prompt, max_tokens=OUTPUT, ignore_eos=True, temperature=TEMPERATURE, seed=seed)
        for seed, prompt in enumerate(PROMPTS)
    ]
    harness.finish()
    return answers


def check_served(served, oracle, modes=("parallel",)):
    """Checks that each mode gives transformers' tokens, greedy and seeded, and that each fixed mode drafts.

    `auto` decides from measured times, so it may rightly draft nothing here. It runs first, so the fixed modes must
    draft from the caches that it leaves. tests/engine/test_heads.py checks `auto` with costs that make it draft.
    """
    from minedraft_client import Client

    samplings = ({"temperature": 0}, {"temperature": TEMPERATURE, "seed": 5})
    requests = [(prompt, parameters) for prompt in PROMPTS for parameters in samplings]
    fixed_modes = [mode for mode in modes if mode != "auto"]
    assert fixed_modes
    answers = {}
    with Client(served.grpc, timeout=120) as client, ThreadPoolExecutor(len(requests)) as pool:

        def generate(request):
            return client.generate(request[0], max_tokens=24, ignore_eos=True, **request[1])

        for mode in (*(["auto"] if "auto" in modes else []), *fixed_modes, "plain"):
            served.probe.control(mode=mode)
            answers[mode] = list(pool.map(generate, requests))

    for (prompt, parameters), plain in zip(requests, answers["plain"], strict=True):
        oracle.check(prompt, plain.token_ids, **parameters)
        assert not plain.draft_tokens
    for mode in modes:
        assert [each.token_ids for each in answers[mode]] == [each.token_ids for each in answers["plain"]], mode
    for mode in fixed_modes:
        accepted = sum(each.accepted_tokens for each in answers[mode])
        assert 0 < accepted < sum(each.draft_tokens for each in answers[mode]), mode
