"""Keyed randomness. Every draw follows from (seed, purpose, agent or group, round), never from global state."""

import hashlib

import numpy as np


def key(*parts: int | str) -> int:
    """A 64-bit key that is the same on every machine. A key may be the first part of another."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def generator(*parts: int | str) -> np.random.Generator:
    return np.random.default_rng(key(*parts))


def seed(*parts: int | str) -> int:
    """A seed for libraries that take at most 31 bits."""
    return key(*parts) >> 33
