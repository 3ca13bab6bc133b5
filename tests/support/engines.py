"""Runs the engine over workers in this process."""

import functools
import math
from dataclasses import dataclass, field, replace

import msgspec

from minedraft.checkpoints.workers import hidden_state_spec_of_partner, read_drafter, read_model
from minedraft.drafters.loader import load_drafter, load_model_proposer
from minedraft.engine.core import Engine
from minedraft.engine.inputs.processor import InputProcessor
from minedraft.protocol import NewRequest, SamplingParams, StateUpdate, VerifyBatch, VerifyCommand
from minedraft.runtime.device import init_device
from minedraft.runtime.loader import load_on_device
from minedraft.settings import EngineSettings, WorkerSettings
from minedraft.workers.drafter import DrafterWorker
from minedraft.workers.verifier import VerifierWorker

SPECULATIVE_MODES = ("sequential", "parallel", "ahead", "auto")
MODES = ("plain", *SPECULATIVE_MODES)


def worker_settings(name, **changes):
    usual = {"dtype": "float32", "block_size": 4, "max_model_len": 256, "num_kv_blocks": 512}
    return WorkerSettings(**{"model": name, **usual, **changes})


def load_worker(name, *, drafting=False, fuse=True, device_context=None, **changes):
    """`device_context` overrides fields of the `DeviceContext`, for instance to use graphs on a CPU."""
    settings = worker_settings(name, **changes)
    if settings.method == "ngram":
        return DrafterWorker(load_drafter(settings))
    place = replace(init_device(settings, drafting=drafting), **device_context or {})
    if drafting and fuse:
        return DrafterWorker(load_model_proposer(place, read_drafter(settings, settings.partner)))
    return VerifierWorker(
        load_on_device(place, read_model(settings), hidden_state_spec_of_partner(settings), fuse=fuse)
    )


def load_with_head(target, head, method="auto", *, fuse=True, device_context=None, **changes):
    verifier, drafter = worker_settings(target, **changes), worker_settings(head, method=method, **changes)
    return (
        load_worker(target, fuse=fuse, device_context=device_context, partner=drafter, **changes),
        load_worker(head, drafting=True, device_context=device_context, method=method, partner=verifier, **changes),
    )


class Described:
    """Wraps a worker and changes what it reports about itself, so that one loaded model serves many tests."""

    def __init__(self, worker, **changes):
        self._worker = worker
        self._changes = changes

    def describe(self):
        return changed_info(self._worker.describe(), **self._changes)

    def __getattr__(self, name):
        return getattr(self._worker, name)


def changed_info(info, **changes):
    """A smaller `num_blocks` applies to every cache group."""
    info = msgspec.structs.replace(info, **changes)
    groups = [
        msgspec.structs.replace(group, num_blocks=min(group.num_blocks, info.num_blocks)) for group in info.cache_groups
    ]
    return msgspec.structs.replace(info, cache_groups=tuple(groups))


def new_requests(prompts, samplings=None, tables=None, blocks_each=16):
    """An update that resets a worker and puts prompt i in slot i, with its own blocks unless `tables` names them."""
    update = StateUpdate(reset=True)
    for slot, prompt in enumerate(prompts):
        update.new_requests.append(NewRequest(slot, prompt, samplings[slot] if samplings else SamplingParams()))
        table = tables[slot] if tables else range(slot * blocks_each, (slot + 1) * blocks_each)
        update.new_blocks += [(0, slot, index, block) for index, block in enumerate(table)]
    return update


def verify(worker, rows, update, drafts=()):
    """Runs one pass and waits for it."""
    return worker.verify(VerifyCommand(VerifyBatch(rows, update)), drafts)


@dataclass
class Answer:
    """Receives a request's outputs as soon as the engine announces them."""

    request: object = None
    outputs: list = field(default_factory=list)
    error: Exception | None = None

    def receive(self, request, error):
        assert not self.ended, "an output after the final one"
        if error:
            self.error = error
        else:
            self.outputs.append(request.take_output())

    @property
    def ended(self):
        return bool(self.error or (self.outputs and self.outputs[-1].final))

    def deltas(self, choice=0):
        return [output.deltas[choice] for output in self.outputs]

    def ids_of(self, choice):
        return [token for delta in self.deltas(choice) for token in delta.token_ids]

    @property
    def ids(self):
        return self.ids_of(0)

    @property
    def text(self):
        return "".join(delta.text for delta in self.deltas())

    @property
    def logprobs(self):
        return [entry for delta in self.deltas() for entry in delta.logprobs]

    @property
    def reason(self):
        return self.deltas()[-1].finish_reason

    @property
    def acceptance(self):
        return self.request.accepted_tokens / self.request.draft_tokens


@functools.cache
def _input_processor(info, share_prefixes, policy="fcfs"):
    return InputProcessor(info, share_prefixes, EngineSettings(scheduling_policy=policy))


class Harness:
    """Greedy, streamed and k = 4 unless told otherwise. The drafter counts as a device of its own by default.

    With `siblings`, a fixed mode asks for that many for each draft, and verifies all that are likely enough.
    """

    def __init__(self, verifier, drafter=None, mode="sequential", k=4, siblings=0, draft_device="cpu:1", **settings):
        settings = EngineSettings(mode=mode if drafter else "plain", num_speculative_tokens=k, **settings)
        self.engine = Engine(
            settings, Described(verifier, device="cpu:0"), drafter and Described(drafter, device=draft_device)
        )
        self.input_processor = _input_processor(
            self.engine.verifier_info, settings.enable_prefix_caching, settings.scheduling_policy
        )
        # These two come from measured times. Constants give a fixed mode the same steps on every machine.
        self.engine.timer.min_lead = math.inf
        self.engine.planner._prefill_ratio = lambda: 1.0
        if siblings:
            fixed = self.engine.planner._fixed
            self.engine.planner._fixed = lambda: replace(
                fixed(), num_siblings=siblings, budget=lambda _tokens, _rows, survivals: len(survivals)
            )
        self.scheduler = self.engine.scheduler
        self.metric = self.engine.recorder.metrics.get

    def submit(self, prompt, stream=True, **parameters):
        answer = Answer()
        parameters = self.input_processor.parameters({"temperature": 0, **parameters})
        answer.request = self.input_processor.request("input_ids", prompt, parameters, stream, answer.receive)
        self.engine.add(answer.request)
        return answer

    def step(self, count=1):
        for _ in range(count):
            if not self.scheduler.idle:
                self.engine.step()
                self.engine.tick(0)
                self.scheduler.audit()

    def finish(self):
        self.step(5000)
        assert self.scheduler.idle

    def generate(self, prompt, **parameters):
        answer = self.submit(prompt, **parameters)
        self.finish()
        return answer

    def generate_all(self, prompts, stagger=0, **parameters):
        answers = []
        for prompt in prompts:
            answers.append(self.submit(prompt, **parameters))
            self.step(stagger)
        self.finish()
        return answers
