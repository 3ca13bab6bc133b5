"""The shape of a recurrent layer's state. The one kind that is served is Qwen3.5's gated delta net."""

from typing import Any, NamedTuple

HYBRID_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text")  # the model_type of the text config
_KEYS = (
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    "linear_conv_kernel_dim",
)


class RecurrentSpec(NamedTuple):
    """The sizes of one gated delta net. Each key head serves value_heads / key_heads adjacent value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int  # the convolution reads this many tokens, the current one included

    @classmethod
    def of(cls, config: Any) -> "RecurrentSpec":
        """Reads a text config. Raises ValueError for sizes that no such layer can have."""
        spec = cls(*(getattr(config, key) for key in _KEYS))
        for key, value in zip(_KEYS, spec, strict=True):
            if type(value) is not int or value < 1:
                raise ValueError(f"{key} cannot be {value!r}")
        if spec.value_heads % spec.key_heads:
            raise ValueError(f"{_KEYS[0]} ({spec.key_heads}) does not divide {_KEYS[1]} ({spec.value_heads})")
        if config.hidden_act not in ("silu", "swish"):
            raise ValueError(f"hidden_act must be silu for its recurrent layers, and is {config.hidden_act!r}")
        return spec

    @property
    def parts(self) -> tuple[int, int, int]:
        """The widths of a token's queries, keys and values, which are the convolution's channels."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return sum(self.parts)

    @property
    def input_width(self) -> int:
        """The values that are logged for a token: the convolution's input, then b and a for each value head."""
        return self.channels + 2 * self.value_heads

    def on_rank(self, num_ranks: int) -> "RecurrentSpec":
        return self._replace(key_heads=self.key_heads // num_ranks, value_heads=self.value_heads // num_ranks)

    def state_bytes(self, input_bytes: int) -> int:
        """The size of one sequence's state: the float32 matrices, and the inputs that the convolution still reads."""
        return 4 * self.value_heads * self.key_dim * self.value_dim + self.log_bytes(input_bytes, self.conv_size - 1)

    def log_bytes(self, input_bytes: int, num_tokens: int) -> int:
        """The further memory with which `num_tokens` can be undone."""
        return num_tokens * self.input_width * input_bytes
