"""Gumbel noise as a pure function of (seed, output position, token id).

Integer hashing gives the same bits on every device and in every batch, which torch's
generators do not. Changing it changes every seeded answer.
"""

import hashlib

import torch
from torch import Tensor

from specfleet_workers.engine.transfer import upload

Place = tuple[int, int]  # a seed, and a position in the output


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
_STEP = _signed(0x9E3779B97F4A7C15)
_MULTIPLIERS = ((30, _signed(0xBF58476D1CE4E5B9)), (27, _signed(0x94D049BB133111EB)))


def gumbel(places: list[Place], vocab_size: int, device: torch.device) -> Tensor:
    """Makes the noise for each place, as [places, vocabulary] in float32."""
    distinct = {place: row for row, place in enumerate(set(places))}
    numbers = [noise_key(*place) for place in distinct] + [distinct[place] for place in places]
    keys, rows = upload(numbers, device).split([len(distinct), len(places)])
    bits = keys[:, None] + torch.arange(vocab_size, device=device) * _STEP
    for shift, multiplier in _MULTIPLIERS:
        bits ^= _shift_right(bits, shift)
        bits *= multiplier
    bits ^= _shift_right(bits, 31)
    # 52 bits and a half: never 0 or 1, and fine enough for the far tail of a large vocabulary.
    uniform = _shift_right(bits, 12).double().add_(0.5).mul_(2.0**-52)
    noise = uniform.log_().neg_().log_().neg_().float()
    return noise.index_select(0, rows)


def generator(seed: int, purpose: str) -> torch.Generator:
    """Makes a generator for `rejection`, whose coins must be independent of the Gumbel noise."""
    return torch.Generator().manual_seed(noise_key(seed, purpose))


def noise_key(seed: int, use: int | str) -> int:
    digest = hashlib.blake2b(f"{seed} {use}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """Shifts in zeros, where torch's `>>` copies the sign bit."""
    return (bits >> count).bitwise_and_((1 << (64 - count)) - 1)
