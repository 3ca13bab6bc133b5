"""What becomes of the flags of `vllm serve` that the parser does not define: renamed, accepted or refused.

The names are those of vLLM 0.36, and of earlier releases where scripts and `model.json` files still have them.
"""

import difflib
from collections.abc import Collection
from fnmatch import fnmatchcase

from minedraft.engine.inputs.limits import MAX_LOGPROBS

RENAMED = {
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-O": "--optimization-level",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-asc": "--api-server-count",
    "--spec-method": "--speculative-config.method",
    "--spec-model": "--speculative-config.model",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
    "--speculative-model": "--speculative-config.model",
    "--speculative-draft-tensor-parallel-size": "--speculative-config.draft_tensor_parallel_size",
    "--speculative-disable-by-batch-size": "--speculative-config.disable_by_batch_size",
    "--ngram-prompt-lookup-min": "--speculative-config.prompt_lookup_min",
    "--ngram-prompt-lookup-max": "--speculative-config.prompt_lookup_max",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--num-gpu-blocks-override": "--num-kv-blocks",
    "--max-num-queued-reqs": "--max-queued-requests",
    "--max-num-queued-tokens": "--max-queued-tokens",
}

# In the tables below, a name that ends in "=" takes a value, and any other is a switch. "*" matches any text.

# These ask for what the server always does.
_ALWAYS = """
    enable-auto-tool-choice enable-reasoning enable-chunked-prefill async-scheduling language-model-only
    enable-prompt-tokens-details enable-request-id-headers enable-tokenizer-info-endpoint
    exclude-tools-when-tool-choice-none disable-log-requests disable-uvicorn-access-log disable-fastapi-docs
    disable-cascade-attn skip-mm-profiling use-replayssm
"""
# These tune vLLM's speed, its logs or its handling of images. None can change an output.
_NO_EFFECT = """
    swap-space= compilation-config= optimization-level= performance-mode= cudagraph-capture-sizes= cuda-graph-sizes=
    max-cudagraph-capture-size= max-seq-len-to-capture= attention-config= kernel-config= ir-op-priority=
    enable-flashinfer-autotune moe-backend= linear-backend= all2all-backend= gdn-prefill-backend= mamba-backend=
    mamba-cache-mode= mamba-block-size= disable-custom-all-reduce distributed-executor-backend= worker-use-ray
    distributed-timeout-seconds= max-parallel-loading-workers= numa-bind api-server-count= renderer-num-workers=
    disable-frontend-multiprocessing tokenizer-pool-size= num-scheduler-steps= use-v2-block-manager
    disable-async-output-proc stream-interval= long-prefill-token-threshold= max-num-partial-prefills=
    max-long-partial-prefills= disable-hybrid-kv-cache-manager prefix-caching-hash-algo= kv-sharing-fast-prefill
    safetensors-*= model-loader-extra-config= ignore-patterns= use-tqdm-on-load model-impl= code-revision=
    chat-template-content-format= guided-decoding-backend= structured-outputs-config=
    disable-log-stats enable-log-requests enable-log-outputs enable-log-deltas max-log-len= log-level=
    uvicorn-log-level= log-error-stack disable-access-log-for-endpoints= show-hidden-metrics-for-version=
    logging-config= aggregate-engine-logging enable-logging-iteration-details jit-monitor-mode= jit-monitor-verbose
    async-scheduling-depth= scheduler-reserve-full-isl long-prefill-token-threshold-adaptive watermark= monokernel
    mamba-prefill-backend= replayssm-buffer-len= pt-load-map-location= shuffle-safetensors-files
    release-weight-page-cache cpu-distributed-timeout-seconds= allow-deprecated-quantization
    fully-sharded-loras specialize-active-lora lora-extra-vocab-size=
    limit-mm-per-prompt= mm-processor-*= mm-encoder-tp-mode= mm-encoder-attn-*= mm-shm-*= media-io-kwargs=
    disable-mm-preprocessor-cache disable-chunked-mm-input allowed-local-media-path= allowed-media-domains=
    interleave-mm-strings encoder-cache-size= video-pruning-*=
"""
# These have no effect either, for a reason that the user should know.
_EXPLAINED = {
    "trust-remote-code": "code in a model's repository is never run",
    "tool-call-parser=": "the format of tool calls is read from the chat template",
    "reasoning-parser=": "the format of reasoning is read from the chat template",
    "max-loras= max-cpu-loras=": "every adapter stays loaded, and a batch may have any number of them",
    "lora-dtype=": "adapters have the model's dtype",
    "enable-expert-parallel": "--tensor-parallel-size splits the experts too",
    "no-enable-chunked-prefill": "prefill is always chunked; --max-num-batched-tokens sets the size",
}
_REPLICAS = "Run one server for each replica, behind a load balancer"
_ONE_MACHINE = "Split the model over one machine's GPUs with --tensor-parallel-size"
_GENERATION = "This server only generates text"
_HF_FILES = "Serve the checkpoint in Hugging Face's format, and leave this flag out"
_PROXY = "Put a proxy in front of the server"
_RAISE_MEMORY = "Use a quantised checkpoint, --quantization on a CPU, or a larger --tensor-parallel-size"
# For each of these: the values that are accepted, and the alternative to any other.
_SOME_VALUES: dict[str, tuple[Collection[str], str]] = {
    "kv-cache-dtype": (["auto"], "The KV cache has the model's dtype. To save memory, lower --max-model-len"),
    "mamba-*cache-dtype": (["auto"], "Leave it out"),
    "max-logprobs": ([*map(str, range(MAX_LOGPROBS + 1))], f"A request gets at most {MAX_LOGPROBS}"),
    "logprobs-mode": (["raw_logprobs"], "Logprobs are always raw_logprobs"),
    "pipeline-parallel-size": (["1"], _ONE_MACHINE),
    "*-context-parallel-size": (["1"], _ONE_MACHINE),
    "nnodes": (["1"], _ONE_MACHINE),
    "data-parallel-size": (["1"], _REPLICAS),
    "cpu-offload-gb": (["0", "0.0"], _RAISE_MEMORY),
    "runner": (["auto", "generate"], _GENERATION),
    "task": (["auto", "generate"], _GENERATION),
    "convert": (["auto", "none"], _GENERATION),
    "tokenizer-mode": (["auto", "hf"], _HF_FILES),
    "config-format": (["auto", "hf"], _HF_FILES),
    "load-format": (["auto", "hf", "safetensors", "fastsafetensors", "pt", "gguf"], _HF_FILES),
    "response-role": (["assistant"], "The role of an answer is always assistant"),
    "tool-strict-level": (["auto"], "Send tool_choice required, or a named function, to constrain a call"),
    "device": (["auto"], "Use --target-device"),
}
# The alternative to each of these. A switch is accepted in its --no- form.
_REFUSED = {
    "enable-eplb eplb-config= expert-placement-strategy= enable-dbo": "Leave it out",
    "data-parallel-*-lb data-parallel-*= headless": _REPLICAS,
    "max-num-active-seqs=": "Use --max-num-seqs",
    "max-num-scheduled-tokens=": "Use --max-num-batched-tokens",
    "numa-bind-*=": "Name the cores with --target-device, as in cpu:0-15",
    "masked-token-ids=": "Send logit_bias in the request",
    "enable-server-load-tracking enable-per-request-metrics enable-mfu-metrics kv-cache-metrics": "Use /metrics",
    "node-rank= master-addr= master-port=": _ONE_MACHINE,
    "device-ids=": "Use --target-device, as in cuda:0,1",
    "enable-tower-connector-lora default-mm-loras=": _GENERATION,
    "lora-target-modules=": "Every layer that an adapter has is applied, so leave it out",
    "kv-cache-memory*=": "Use --num-kv-blocks or --gpu-memory-utilization",
    "calculate-kv-scales": "The KV cache has the model's dtype, so leave it out",
    "kv-transfer-config= kv-events-config= kv-offloading-*=": "The KV cache stays in one server's memory; leave it out",
    "offload-*= cpu-offload-params=": _RAISE_MEMORY,
    "quantization-config=": "Serve a quantised checkpoint, or use --quantization int8 or int4 on a CPU",
    "rope-scaling= rope-theta=": "Set rope_parameters in --hf-overrides",
    "hf-config-path=": "Use --hf-overrides",
    "disable-sliding-window": "Set --max-model-len to the window's length",
    "skip-tokenizer-init tokens-only": "Leave it out; a prompt can be a list of token ids",
    "enable-prompt-embeds enable-mm-embeds": "Send text or token ids",
    "pooler-config= override-pooler-config= io-processor-plugin=": _GENERATION,
    "logits-processors= logits-processor-pattern=": "Send logit_bias or structured outputs in the request",
    "tool-parser-plugin= reasoning-parser-plugin=": "Give the tokenizer a response_template that describes the format",
    "tool-server=": "Run the tools in the client",
    "trust-request-chat-template": "Set the template with --chat-template",
    "return-tokens-as-token-ids": "Send return_tokens_as_token_ids in the request",
    "enable-force-include-usage": "Send stream_options.include_usage in the request",
    "enable-sleep-mode": "Stop the server to free its memory",
    "uds=": "Listen on loopback with --host and --port",
    "middleware= ssl-ciphers= enable-ssl-refresh": _PROXY,
    "grpc": "Use Triton's gRPC API, on --grpc-port",
    "otlp-traces-endpoint= collect-detailed-traces=": "Use /metrics; a request's X-Request-Id is kept",
    "scheduler-cls=": "Use --scheduling-policy",
    "worker-cls= worker-extension-cls=": "Leave it out",
}


class RefusedError(ValueError):
    """A flag is unknown, or asks for something that the server lacks."""


def takes_value(flag: str) -> bool | None:
    """Whether one of vLLM's flags takes a value. None if no table has it."""
    name = flag.removeprefix("--")
    for table in (_ALWAYS, _NO_EFFECT, *_EXPLAINED, *(f"{each}=" for each in _SOME_VALUES), *_REFUSED):
        if entry := _find(name.removeprefix("no-"), table):
            return entry.endswith("=")
    return None


def judge(flag: str, value: str | None, own_flags: Collection[str]) -> str | None:
    """Returns a note for the user if the flag is accepted and needs one. Raises `RefusedError` if it is refused."""
    name = flag.removeprefix("--")
    if takes_value(flag) is None:
        close = difflib.get_close_matches(flag, own_flags, 1, 0.8)
        advice = f"Did you mean {close[0]}?" if close else "--help lists the flags."
        raise RefusedError(f"{flag} is not supported. {advice}")
    if takes_value(flag) and value is None:
        raise RefusedError(f"{flag} needs a value.")
    for entry, reason in _EXPLAINED.items():
        if _find(name, entry):
            return f"{flag} has no effect: {reason}"
    for pattern, (accepted, alternative) in _SOME_VALUES.items():
        if fnmatchcase(name, pattern):
            if value not in accepted:
                raise RefusedError(f"{flag} {value} is not supported. {alternative}.")
            return None
    if name.startswith("no-"):
        return f"{flag} has no effect" if _find(name.removeprefix("no-"), _ALWAYS) else None
    for entries, alternative in _REFUSED.items():
        if _find(name, entries):
            raise RefusedError(f"{flag} is not supported. {alternative}.")
    return None if _find(name, _ALWAYS) else f"{flag} has no effect"


def _find(name: str, table: str) -> str | None:
    return next((entry for entry in table.split() if fnmatchcase(name, entry.removesuffix("="))), None)
