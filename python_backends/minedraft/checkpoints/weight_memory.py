"""Estimates the memory that a worker's weights take once they are loaded."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from minedraft.checkpoints import sizing
from minedraft.checkpoints.architecture import Architecture
from minedraft.checkpoints.parameters import Parameter
from minedraft.checkpoints.quantisation import needs_library_layers, scheme_of
from minedraft.checkpoints.sharding import shard_count, sharding_plan
from minedraft.settings import WorkerSettings

_SCALE_BITS = 0.125  # --quantization has a float32 scale for each 256 weights


def weight_bytes(
    settings: WorkerSettings,
    architecture: Architecture,
    parameters: Sequence[Parameter],
    packed_bits: int | None,
    fused: bool,
) -> int:
    """Returns the bytes on each rank.

    `packed_bits` is the size of a bfloat16 weight of a linear layer if the native CPU kernels repack it, or else None.
    The `fused` forward on those kernels reads a tied embedding table from the repacked output head.
    """
    ranks, dtype = settings.tensor_parallel_size, sizing.weight_dtype(settings, architecture)
    plan = sharding_plan(settings.model, architecture, ranks) if ranks > 1 else {}
    plain_bits = 8 * sizing.DTYPE_BYTES[dtype]
    scheme, tied = scheme_of(architecture.config), any(each.kind == "tied_head" for each in parameters)

    def bits(parameter: Parameter) -> float:
        if parameter.kind == "other":
            return plain_bits
        stored = scheme and scheme.matrix_bytes(parameter.layer, parameter.outputs, parameter.inputs)
        copies = packed_bits and not (fused or stored or settings.quantization)  # as sharding does
        if parameter.kind == "embedding" and tied and ranks == 1 and not copies:
            return 0  # it is counted as the output head
        if stored:
            return 8 * stored / parameter.size
        if needs_library_layers(architecture.config) and parameter.kind in ("linear", "experts"):
            return _declared_bits(architecture)
        if scheme and packed_bits and parameter.layer.endswith("kv_b_proj"):
            return 2 * packed_bits  # it is loaded and then cut into heads, and the CPU kernels free no weights
        if settings.quantization and parameter.layer.rpartition(".")[2] not in sizing.UNQUANTIZED_LAYERS:
            return sizing.quantized_bits(settings, architecture, parameter.layer) + _SCALE_BITS
        return packed_bits if packed_bits and dtype == "bfloat16" and parameter.kind != "embedding" else plain_bits

    def shards(parameter: Parameter) -> int:
        if parameter.kind in ("output_head", "tied_head"):
            return 1 if parameter.outputs % ranks else ranks
        split = parameter.kind == "experts" or any(fnmatchcase(parameter.layer, f"*.{pattern}") for pattern in plan)
        return shard_count(architecture, parameter.layer, ranks) if split else 1

    return round(sum(each.size * bits(each) / shards(each) for each in parameters) / 8)


def _declared_bits(architecture: Architecture) -> float:
    """The bits of a weight in a quantisation library's own layers, without their scales."""
    declared = getattr(architecture.config, "quantization_config", {})
    values = declared if isinstance(declared, dict) else declared.to_dict()
    bits = values.get("bits")
    return bits if isinstance(bits, int | float) else 4 if values.get("load_in_4bit") else 8
