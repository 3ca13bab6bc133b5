"""Checks through the server, at full size, that speculation in a batch gives the logprobs of plain decoding alone."""

import asyncio

from gpu_checks import checkpoints
from gpu_checks.load import serving
from gpu_checks.options import Options
from gpu_checks.report import Recorder
from gpu_checks.speed import eagle3_flags
from minedraft.bench.workload import Prompt
from minedraft_client import AsyncClient, Completion

_OUTPUT_TOKENS = 32


def run(options: Options, recorder: Recorder) -> None:
    count, longest = options.sizes.batch // 4, options.sizes.context
    with serving(options, recorder, *eagle3_flags(options), "--no-enable-prefix-caching") as served:
        prompts = [served.new_prompts(1, longest * (index + 1) // count)[0] for index in range(count)]
        drafted = asyncio.run(_generate(served.url, prompts, together=True))
        served.probe.control(mode="plain")
        plain = asyncio.run(_generate(served.url, prompts, together=False))
    equal = sum(one.choices == other.choices for one, other in zip(drafted, plain, strict=True))
    accepted = sum(each.accepted_tokens for each in drafted)
    recorder.figures("tokens and logprobs", requests=count, equal=equal, accepted_drafts=accepted)
    if equal < count or not accepted:
        raise AssertionError(f"{count - equal} of {count} outputs differ, with {accepted} drafts accepted.")


async def _generate(url: str, prompts: list[Prompt], *, together: bool) -> list[Completion]:
    async with AsyncClient(url) as client:
        calls = (
            client.generate(
                prompt.content,
                max_tokens=_OUTPUT_TOKENS,
                temperature=checkpoints.TEMPERATURE,
                seed=seed,
                ignore_eos=True,
                logprobs=2,
            )
            for seed, prompt in enumerate(prompts)
        )
        return await asyncio.gather(*calls) if together else [await call for call in calls]
