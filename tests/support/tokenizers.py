"""A small SentencePiece tokenizer."""

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers


def sentencepiece_tokenizer():
    """A tokenizer like Llama 2's: words carry a leading space, the first is stripped, and it has byte fallback."""
    tokens = ["<s>", "▁", "a", "b", "▁a", "▁b", "▁ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "b")]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    backend.add_special_tokens(["<s>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
