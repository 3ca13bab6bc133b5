"""The verifier: it queues forward passes of the target model, and returns their outputs in order."""

import contextlib
import queue
import threading
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from minedraft.errors import WorkerError
from minedraft.protocol import StateUpdate, VerifyBatch, VerifyCommand, VerifyOutput, WorkerInfo, guesses_hold
from minedraft.runtime.model_runner import ModelRunner
from minedraft.sampling.grammar_cache import STACK_BYTES, BackgroundCompiler
from minedraft.threads import stop_with
from minedraft.workers.verify_pass import LaunchedPass, PassLauncher

_STOP_SECONDS = 10


# A batch and its drafts, or the update of a discarded batch. None stops the thread.
_Work = tuple[VerifyBatch, Sequence[Tensor]] | StateUpdate | None


class VerifierWorker:
    """Launches passes on a thread of its own, so that one can run while the caller handles the one before it.

    With `to_host`, hidden states are returned in host memory.
    """

    def __init__(self, model: ModelRunner, *, to_host: bool = False) -> None:
        self.model = model
        self.launcher = PassLauncher(model, to_host=to_host)
        self._work: queue.SimpleQueue[_Work] = queue.SimpleQueue()
        self._launched: queue.SimpleQueue[LaunchedPass | Exception] = queue.SimpleQueue()
        self._num_launching = 0  # submitted, and not yet taken from `_launched`
        self._oldest: LaunchedPass | None = None  # taken from `_launched`, and not yet collected
        self._last_end = 0.0
        self._compiler = BackgroundCompiler()
        threading.stack_size(STACK_BYTES)  # a pass compiles quick grammars itself
        arguments = self.launcher, self._work, self._launched
        thread = threading.Thread(target=_launch_passes, args=arguments, name="minedraft-verify", daemon=True)
        thread.start()
        self._stop_thread = stop_with(self, thread, self._work, _STOP_SECONDS)

    def describe(self) -> WorkerInfo:
        return self.model.info

    def close(self) -> None:
        self.model.close()
        self._stop_thread()

    def verify(self, command: VerifyCommand, drafts: Sequence[Tensor]) -> tuple[VerifyOutput | None, Tensor | None]:
        """Triton takes the buffers of `drafts` back when this returns, so a pass that may end later gets copies."""
        in_flight = self._num_launching or self._oldest
        if not drafts or (command.collect and command.max_wait is None and not in_flight):
            return self._verify(command, drafts)
        copies, copied = self.model.copy_inputs(drafts)
        try:
            return self._verify(command, copies)
        finally:
            copied.wait()  # it has had as long as the pass that was collected

    def _verify(self, command: VerifyCommand, drafts: Sequence[Tensor]) -> tuple[VerifyOutput | None, Tensor | None]:
        if batch := command.submit:
            for grammar in batch.grammars:
                self._compiler.submit(grammar)
            if batch.guesses:
                return self._collect_then_submit(batch, drafts)
            self._submit(batch, drafts)
        launched = self._collect(command.max_wait) if command.collect else None
        return (self._output(launched), launched.hidden_states) if launched else (None, None)

    def drop_passes(self) -> None:
        """Waits until every submitted pass has been launched, and forgets them all."""
        self._oldest = None
        while self._num_launching:
            self._launched.get()
            self._num_launching -= 1

    def _submit(self, batch: VerifyBatch, drafts: Sequence[Tensor]) -> None:
        if batch.update.reset:
            self.drop_passes()
        self._num_launching += 1
        self._work.put((batch, drafts))

    def _collect_then_submit(self, batch: VerifyBatch, drafts: Sequence[Tensor]) -> tuple[VerifyOutput, Tensor | None]:
        """Submits a batch of lookahead drafts, unless the pass before it proves a guess wrong."""
        previous = self._collect(None)
        assert previous is not None
        output = self._output(previous)
        if guesses_hold(batch, previous.rows, output):
            self._submit(batch, drafts)
        else:
            output.next_discarded = True
            self._work.put(batch.update)
        return output, previous.hidden_states

    def _collect(self, max_wait: float | None) -> LaunchedPass | None:
        """Takes the oldest pass. Returns None if it has not ended within `max_wait` seconds."""
        started = time.monotonic()
        if self._oldest is None:
            if not self._num_launching:
                raise WorkerError("no pass is in flight")
            try:
                result = self._launched.get(timeout=max_wait)
            except queue.Empty:
                return None
            self._num_launching -= 1
            if isinstance(result, Exception):
                raise result
            self._oldest = result
        if max_wait is not None and not self._oldest.ended.wait(started + max_wait - time.monotonic()):
            return None
        launched, self._oldest = self._oldest, None
        return launched

    def _output(self, launched: LaunchedPass) -> VerifyOutput:
        output = launched.output()
        output.compiling = self._compiler.pending()
        # A GPU starts a pass only when the one before it has ended.
        output.started = max(launched.started.time, self._last_end)
        output.seconds = launched.ended.seconds_since(launched.started)
        self._last_end = min(output.started + output.seconds, time.monotonic())
        return output


@torch.inference_mode()
def _launch_passes(
    launcher: PassLauncher, work: "queue.SimpleQueue[_Work]", launched: "queue.SimpleQueue[LaunchedPass | Exception]"
) -> None:
    if launcher.device.type == "cuda":
        torch.cuda.set_device(launcher.device)  # a new thread starts on GPU 0, and would open a context there
    while (item := work.get()) is not None:
        if isinstance(item, StateUpdate):
            with contextlib.suppress(Exception):  # the next pass reports it
                launcher.apply_only(item)
            continue
        result: LaunchedPass | Exception
        try:
            result = launcher.launch(*item)
        except Exception as error:
            result = error
        del item  # its drafts may be Triton's, which are released with the call
        launched.put(result)
        del result
