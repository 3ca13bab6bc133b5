"""The Gumbel noise that the drafter and the verifier share. Seeded output depends on every detail here.

Token t at position p of choice c takes word t % 4 of Philox4x32-10, with the 64-bit seed as its key
and (t // 4, p, c, 0) as its counter. With v = (word + 0.5) / 2**32, the noise is -log(-log(1 - v)):
large noise comes from small v, where float32 is most precise, so rare tokens get their true probability.
"""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def philox(counter: tuple[Tensor, Tensor, Tensor, Tensor], key: tuple[Tensor, Tensor]) -> list[Tensor]:
    """Philox4x32-10 on broadcastable int64 tensors of 32-bit words. Products may overflow; their bits stay right."""
    a, b, c, d = counter
    low, high = key
    for _ in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = ((right >> 32) ^ b ^ low) & _WORD, right & _WORD, ((left >> 32) ^ d ^ high) & _WORD, left & _WORD
        low, high = low + 0x9E3779B9, high + 0xBB67AE85
    return [a, b, c, d]


def gumbel_noise(keys: Tensor, vocab_size: int) -> Tensor:
    """Returns noise of [rows, vocab_size]. A row of `keys` is the seed's low and high words, position and choice."""
    low, high, position, choice = keys[:, :, None].unbind(1)
    quads = torch.arange(-(-vocab_size // 4), device=keys.device)
    words = philox((quads, position, choice, torch.zeros_like(position)), (low, high))
    uniform = (torch.stack(words, dim=-1).flatten(1)[:, :vocab_size].float() + 0.5) * 2.0**-32
    return -torch.log(-torch.log1p(-uniform.clamp(max=1 - 2.0**-24)))
