"""The engine over workers in this process."""

import functools
from dataclasses import dataclass, field, replace

import msgspec

from minedraft.checkpoints.workers import needs_of_partner, read_drafter, read_model
from minedraft.drafters.loading import load_drafter, load_stepping
from minedraft.engine.engine import Engine
from minedraft.engine.intake import Intake
from minedraft.engine.parameters import parse_parameters
from minedraft.runtime.loading import load_at
from minedraft.runtime.site import find_site
from minedraft.settings import EngineSettings, WorkerSettings
from minedraft.workers.drafter import DrafterWorker
from minedraft.workers.verifier import VerifierWorker

SPECULATIVE_MODES = ("sequential", "parallel", "ahead", "auto")
MODES = ("plain", *SPECULATIVE_MODES)


def worker_settings(name, **changes):
    usual = {"dtype": "float32", "block_size": 4, "max_model_len": 256, "num_kv_blocks": 512}
    return WorkerSettings(**{"model": name, **usual, **changes})


def load_worker(name, *, drafting=False, fuse=True, site=None, **changes):
    """`site` has changes to where it runs, such as graphs on a CPU."""
    settings = worker_settings(name, **changes)
    if settings.method == "ngram":
        return DrafterWorker(load_drafter(settings))
    place = replace(find_site(settings, drafting=drafting), **site or {})
    if drafting and fuse:
        return DrafterWorker(load_stepping(place, read_drafter(settings, settings.partner)))
    return VerifierWorker(load_at(place, read_model(settings), needs_of_partner(settings), fuse=fuse))


def load_with_head(target, head, method="auto", *, fuse=True, site=None, **changes):
    verifier, drafter = worker_settings(target, **changes), worker_settings(head, method=method, **changes)
    return (
        load_worker(target, fuse=fuse, site=site, partner=drafter, **changes),
        load_worker(head, drafting=True, site=site, method=method, partner=verifier, **changes),
    )


class Described:
    """A worker that admits to less than it has, so that one loaded model serves many tests."""

    def __init__(self, worker, **changes):
        self._worker = worker
        self._changes = changes

    def describe(self):
        return msgspec.structs.replace(self._worker.describe(), **self._changes)

    def __getattr__(self, name):
        return getattr(self._worker, name)


@dataclass
class Answer:
    request: object = None
    outputs: list = field(default_factory=list)

    def receive(self, request, output):
        assert not (self.outputs and self.outputs[-1].final), "an output after the final one"
        request.render(output)
        self.outputs.append(output)

    def deltas(self, choice=0):
        return [output.deltas[choice] for output in self.outputs if output.deltas]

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
    def error(self):
        return self.outputs[-1].error

    @property
    def acceptance(self):
        return self.request.accepted_tokens / self.request.draft_tokens


_intake = functools.cache(Intake)


class Harness:
    """Greedy, streamed and k = 4 unless told otherwise. The drafter counts as a device of its own."""

    def __init__(self, verifier, drafter=None, mode="sequential", k=4, **settings):
        settings = EngineSettings(mode=mode if drafter else "plain", num_speculative_tokens=k, **settings)
        self.engine = Engine(
            settings, Described(verifier, device="cpu:0"), drafter and Described(drafter, device="cpu:1")
        )
        self.intake = _intake(self.engine.verifier_info, settings.enable_prefix_caching)
        self.scheduler = self.engine.scheduler
        self.metric = self.engine.recorder.metrics.get

    def submit(self, prompt, stream=True, **parameters):
        answer = Answer()
        answer.request = self.intake.request(
            "input_ids", prompt, parse_parameters({"temperature": 0, **parameters}), stream, answer.receive
        )
        self.engine.add(answer.request)
        return answer

    def step(self, count=1):
        for _ in range(count):
            if not self.scheduler.idle:
                self.engine.step()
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
