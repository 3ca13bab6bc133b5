#!/usr/bin/env python3
"""Serve OpenVINO GenAI's continuous batching on loopback, with as much of the OpenAI API as peer_speed.py uses.

The `openvino-genai` package has no server. Run this in its environment, with `fastapi` and `uvicorn` installed.
"""

import argparse
import itertools
import json
import queue
import threading
from collections.abc import Iterator
from typing import Any

import openvino_genai as genai
import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

# A request's prompt, its `max_tokens`, and a queue for its new token ids, which ends with None.
Job = tuple[str, int, "queue.Queue[list[int] | None]"]


def run_engine(pipeline: Any, jobs: "queue.Queue[Job]", num_drafts: int) -> None:
    running: list[tuple[Any, Any]] = []
    request_ids = itertools.count()
    while True:
        while not (running and jobs.empty()):
            prompt, max_tokens, output = jobs.get()
            config = genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=True, apply_chat_template=False)
            if num_drafts:
                config.num_assistant_tokens = num_drafts
            running.append((pipeline.add_request(next(request_ids), prompt, config), output))
        pipeline.step()
        for handle, output in list(running):
            while handle.can_read():
                for sequence in handle.read().values():
                    output.put(sequence.generated_ids)
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                output.put(None)
                running.remove((handle, output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder written by `optimum-cli export openvino`")
    parser.add_argument("--draft-model", help="another such folder, which drafts 3 tokens a round")
    parser.add_argument("--port", type=int, default=9101)
    flags = parser.parse_args()
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching = 1, False
    properties = {"draft_model": genai.draft_model(flags.draft_model, "CPU")} if flags.draft_model else {}
    pipeline = genai.ContinuousBatchingPipeline(flags.model, scheduler, "CPU", properties)
    tokenizer = pipeline.get_tokenizer()
    jobs: queue.Queue[Job] = queue.Queue()
    threading.Thread(target=run_engine, args=(pipeline, jobs, 3 if flags.draft_model else 0), daemon=True).start()
    app = FastAPI()

    def events(output: "queue.Queue[list[int] | None]") -> Iterator[str]:
        count = 0
        for ids in iter(output.get, None):
            count += len(ids)
            yield f"data: {json.dumps({'choices': [{'delta': {'content': tokenizer.decode(ids)}}]})}\n\n"
        yield f"data: {json.dumps({'usage': {'completion_tokens': count}})}\n\n"

    @app.get("/v1/models")
    def models() -> dict[str, Any]:
        return {"data": [{"id": flags.model}]}

    @app.post("/v1/chat/completions")
    def chat(body: dict[str, Any]) -> StreamingResponse:
        output: queue.Queue[list[int] | None] = queue.Queue()
        jobs.put((tokenizer.apply_chat_template(body["messages"], True), body["max_tokens"], output))
        return StreamingResponse(events(output), media_type="text/event-stream")

    uvicorn.run(app, host="127.0.0.1", port=flags.port, log_level="warning")


if __name__ == "__main__":
    main()
