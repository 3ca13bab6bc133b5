"""Tiny random heads in each published format, and what an independent implementation drafts with them.

Weights come from their names, so that a stored case is only a config, shapes and the expected logits.
fixtures/make_heads.py stores those whose implementation cannot be installed beside ours; transformers has the rest.
"""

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

from minedraft.runtime.noise import gumbel_noise
from support import models
from support.engines import Harness

FIXTURES = Path(__file__).parents[1] / "fixtures"
VOCAB_SIZE, HIDDEN, LAYERS, K, OUTPUT = 32, 32, 8, 3, 11
SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": HIDDEN, "intermediate_size": 24, "max_position_embeddings": 256}
# So hot that a random head is often right. No two sequences have a draft round at the same position.
TEMPERATURE = 3.0
PROMPTS = [[4 + (7 * index + length) % 28 for index in range(length)] for length in (3, 17, 31)]
LIVE = ("dflash, transformers", "glm4_moe", "ernie4_5_moe", "gemma4", "gemma4, clustered")


def weight(name, shape):
    """Norms and biases are random too."""
    chance = np.random.RandomState(zlib.crc32(name.encode()))
    if name in ("d2t", "t2d"):  # the reduced vocabulary lacks every fourth token
        kept = torch.arange(VOCAB_SIZE) % 4 != 1
        return kept if name == "t2d" else kept.nonzero()[:, 0] - torch.arange(shape[0])
    if name.endswith("token_ordering"):
        return torch.from_numpy(chance.permutation(shape[0]))
    values = torch.from_numpy(chance.standard_normal(shape)).float()
    if len(shape) == 1:
        return values * 0.2 + (not name.endswith("bias"))
    return (
        values
        if name.endswith("embed_tokens.weight") and shape[1] == HIDDEN
        else values * (2 if "lm_head" in name else 1) / shape[-1] ** 0.5
    )


def filled(model, salt=""):
    model.eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        tensor.copy_(weight(name if name in ("d2t", "t2d") else salt + name, tuple(tensor.shape)))
    return model


def target_model(family="llama", **changes):
    config = models.tiny_config(family, **{**SIZES, "num_hidden_layers": LAYERS, **changes})
    return filled(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"), "target.")


def pick(logits, seed, position):
    return int((logits / TEMPERATURE + gumbel_noise(torch.tensor([[seed, 0, position, 0]]), len(logits))[0]).argmax())


def expected_drafts(target, draft):
    """[position of the last committed token, depth, vocabulary + 1]: logits, then a stated confidence or NaN.

    `draft(tokens, drafts)` gives those two for the next draft.
    """
    expected = torch.full((len(PROMPTS[-1]) + OUTPUT, K, VOCAB_SIZE + 1), torch.nan)
    for seed, prompt in enumerate(PROMPTS):
        tokens = list(prompt)
        for _ in range(OUTPUT - 2):
            tokens.append(pick(target(torch.tensor([tokens])).logits[0, -1], seed, len(tokens)))
            drafts = []
            for row in expected[len(tokens) - 1]:
                row[:-1], row[-1] = draft(tokens, drafts)
                drafts.append(pick(row[:-1], seed, len(tokens) + len(drafts)))
    return expected


def remembered(function):
    """Of a list of tokens."""
    cached = functools.cache(lambda tokens: function(torch.tensor([tokens])))
    return lambda tokens: cached(tuple(tokens))


def streams(target, **options):
    """transformers' hidden states for all but the last of some tokens."""
    return remembered(lambda tokens: target(tokens[:, :-1], output_hidden_states=True, **options).hidden_states)


def chain(target, layer, head):
    """`layer(features, tokens)` is run again over the whole sequence for each draft, with its own outputs appended."""
    states = streams(target)

    def draft(tokens, drafts):
        features = states(tokens)[-1]
        for made in range(len(drafts) + 1):
            last = layer(features, torch.tensor([tokens[1:] + drafts[:made]]))[:, -1:]
            features = torch.cat([features, last], dim=1)
        return head(last)[0, 0], torch.nan

    return draft


@dataclass
class Case:
    target: str
    head: str
    expected: object  # a function, since not every test needs it
    method: str = "auto"


@functools.cache
def stored():
    return json.loads((FIXTURES / "heads.json").read_text())


def names():
    return [*stored(), *LIVE]


def build(name, folder):
    if name in LIVE:
        return (_muse if name.startswith("dflash") else _gemma if name.startswith("gemma") else _native_mtp)(
            name, folder
        )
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
    head, states = filled(transformers.MuseGlimmerAssistantModel(config)), streams(target)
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
    """The layer is one that transformers saved, under the names that these checkpoints give it."""
    glm = family == "glm4_moe"
    sizes = {**(models.GLM if glm else models.ERNIE), "num_hidden_layers": 2, "num_nextn_predict_layers": 1}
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

        def layer(features, tokens):
            positions = torch.arange(tokens.shape[1])[None] + 1
            return mtp.forward_layer(0, features, positions, MtpCache(config=mtp.config), input_ids=tokens)

        return expected_drafts(target, chain(target, layer, target.lm_head))

    return Case(str(folder), str(folder), expected, "mtp")


def _gemma(name, folder):
    target = target_model("gemma4_text", **models.GEMMA4 | {"vocab_size_per_layer_input": VOCAB_SIZE})
    own = {"hidden_size": 16, "num_hidden_layers": 2, "layer_types": models.GEMMA4["layer_types"][:2]}
    own |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    clustered = name.endswith("clustered")
    config = transformers.Gemma4AssistantConfig(
        text_config=models.tiny_config("gemma4_text", **SIZES | models.GEMMA4 | own),
        backbone_hidden_size=HIDDEN,
        use_ordered_embeddings=clustered,
        num_centroids=8,
        centroid_intermediate_top_k=6,
    )
    head = filled(transformers.Gemma4AssistantForCausalLM(config))
    head.save_pretrained(folder / "head")
    seen = remembered(lambda tokens: target(tokens[:, :-1], output_hidden_states=True, return_shared_kv_states=True))

    def draft(tokens, drafts):
        feature, kv = seen(tokens).hidden_states[-1][:, -1:], seen(tokens).shared_kv_states
        for token in (tokens[-1], *drafts):
            embedded = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), feature], dim=-1)
            output = head(inputs_embeds=embedded, position_ids=torch.tensor([[len(tokens) - 1]]), shared_kv_states=kv)
            feature, logits = output.last_hidden_state, output.logits[0, 0]
        # It fills the clusters that it did not choose with a value below all others.
        return logits.masked_fill(logits == logits.min(), -torch.inf) if clustered else logits, torch.nan

    return Case(models.save(target, folder / "target"), str(folder / "head"), lambda: expected_drafts(target, draft))


def run(pair, mode="parallel", **settings):
    """The three prompts together, with their prefill in chunks."""
    harness = Harness(*pair, mode, K, **{"max_num_seqs": 4, "max_num_batched_tokens": 16, **settings})
    answers = [
        harness.submit(prompt, max_tokens=OUTPUT, ignore_eos=True, temperature=TEMPERATURE, seed=seed)
        for seed, prompt in enumerate(PROMPTS)
    ]
    harness.finish()
    return answers


def check_served(served, oracle, modes=("parallel",)):
    """Greedy and seeded, each mode gives `plain`'s tokens, and those are transformers' own."""
    from minedraft_client import Client

    asked = [
        (prompt, each) for prompt in PROMPTS for each in ({"temperature": 0}, {"temperature": TEMPERATURE, "seed": 5})
    ]
    tokens = {}
    with Client(served.grpc, timeout=120) as client, ThreadPoolExecutor(len(asked)) as pool:
        for mode in (*modes, "plain"):
            served.probe.control(mode=mode)
            answers = list(
                pool.map(lambda each: client.generate(each[0], max_tokens=24, ignore_eos=True, **each[1]), asked)
            )
            tokens[mode] = [answer.token_ids for answer in answers]
            accepted, drafted = (
                sum(getattr(each, name) for each in answers) for name in ("accepted_tokens", "draft_tokens")
            )
            assert mode == "auto" or (not drafted if mode == "plain" else 0 < accepted < drafted)
    assert all(own == tokens["plain"] for own in tokens.values())
    for (prompt, parameters), own in zip(asked, tokens["plain"], strict=True):
        oracle.check(prompt, own, **parameters)
