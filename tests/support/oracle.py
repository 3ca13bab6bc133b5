"""The expected output, from transformers' eager model in float32 and its logit processors."""

from collections import Counter

import torch
import transformers

from minedraft.checkpoints.hub import fetch
from minedraft.runtime.backends.noise import gumbel_noise

NEAR_TIE = 1e-5


class Oracle:
    def __init__(self, name, auto_class=transformers.AutoModelForCausalLM):
        folder = fetch(name)
        self.model = auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        self.model.eval().requires_grad_(False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        eos = self.model.generation_config.eos_token_id
        self.eos_ids = eos if isinstance(eos, list) else [eos]
        self._greedy = {}

    def encode(self, text):
        return self.tokenizer.encode(text)

    def chat(self, text):
        return self.tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_dict=False
        )

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def greedy_all(self, prompts, count):
        """Like `greedy`, for several prompts in one batch, which is faster for a large model."""
        if missing := [prompt for prompt in prompts if len(self._greedy.get((tuple(prompt), True), [])) < count]:
            for prompt, ids in zip(missing, self._generate(missing, count, ignore_eos=True), strict=True):
                self._greedy[tuple(prompt), True] = ids
        return [self.greedy(prompt, count) for prompt in prompts]

    def greedy(self, prompt, count, ignore_eos=True):
        """The greedy tokens from transformers' `generate`, cached."""
        known = self._greedy.get((tuple(prompt), ignore_eos), [])
        if len(known) < count:
            known = self._greedy[tuple(prompt), ignore_eos] = self._generate([prompt], count, ignore_eos)[0]
        return known[:count]

    def _generate(self, prompts, count, ignore_eos):
        width = max(map(len, prompts))
        output = self.model.generate(
            torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts]),
            attention_mask=torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]),
            do_sample=False,
            max_new_tokens=count,
            eos_token_id=[self.model.config.get_text_config().vocab_size] if ignore_eos else self.eos_ids,
            pad_token_id=0,
        )
        return output[:, width:].tolist()

    def logits(self, prompt, output):
        """The logits that predict each output token."""
        return self.model(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output)).logits[0]

    def check(self, prompt, output, choice=0, margin=NEAR_TIE, **parameters):
        """Asserts that each token is the one plain decoding samples after the earlier ones, within `margin`."""
        assert output
        for index, (token, logits) in enumerate(zip(output, self.logits(prompt, output), strict=True)):
            scores = self.processed(logits, prompt, output[:index], **parameters)
            if parameters.get("temperature", 0):
                seed = parameters["seed"] % 2**64
                scores += gumbel_noise(
                    torch.tensor([[seed % 2**32, seed >> 32, len(prompt) + index, choice]]), len(scores)
                )[0]
            assert scores[token] >= scores.max() - margin, f"token {index} is {token}, not {int(scores.argmax())}"

    def processed(self, logits, prompt, output, **given):
        """Applies the biases, penalties, temperature and filters in `given` to one row of logits."""
        scores, ids = logits.clone()[None], torch.tensor([prompt + output])
        for token, bias in given.get("logit_bias", {}).items():
            scores[0, int(token)] += bias
        if len(output) < given.get("min_tokens", 0):
            scores[0, [*self.eos_ids, *given.get("stop_token_ids", ())]] = -torch.inf
        if "repetition_penalty" in given:
            scores = transformers.RepetitionPenaltyLogitsProcessor(given["repetition_penalty"])(ids, scores)
        for token, count in Counter(output).items():
            scores[0, token] -= given.get("presence_penalty", 0) + count * given.get("frequency_penalty", 0)
        if given.get("temperature", 0):
            scores = scores / given["temperature"]
            for name, warper in (
                ("min_p", transformers.MinPLogitsWarper),
                ("top_k", transformers.TopKLogitsWarper),
                ("top_p", transformers.TopPLogitsWarper),
            ):
                if name in given:
                    scores = warper(given[name])(ids, scores)
        return scores[0]
