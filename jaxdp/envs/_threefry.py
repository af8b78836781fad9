"""JAX's random numbers, drawn by NumPy, which has nothing to compile.

The generator is Threefry-2x32 with 20 rounds (Salmon and others, 2011). A key is two 32-bit words,
and draw number i encrypts the counter (0, i) under it.
"""

import math

import numpy as np

Key = tuple[int, int]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_WORD = 2**32


def _encrypted(key: Key, count: int) -> tuple[np.ndarray, np.ndarray]:
    schedule = (*key, key[0] ^ key[1] ^ _PARITY)
    x = np.full(count, key[0], np.uint32)
    y: np.ndarray = np.arange(count, dtype=np.uint32) + np.uint32(key[1])
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x += y
            y = ((y << bits) | (y >> (32 - bits))) ^ x
        x += schedule[group % 3]
        y += (schedule[(group + 1) % 3] + group) % _WORD
    return x, y


def split(key: Key, count: int) -> list[Key]:
    """`jax.random.split`."""
    return list(zip(*(words.tolist() for words in _encrypted(key, count)), strict=True))


def uniform(key: Key, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`jax.random.uniform`: the leading random bits, as a fraction."""
    x, y = _encrypted(key, math.prod(shape))
    bits = x ^ y if dtype.itemsize == 4 else x.astype(np.uint64) << 32 | y
    digits = np.finfo(dtype).nmant
    return ((bits >> (8 * dtype.itemsize - digits)).astype(dtype) / 2**digits).reshape(shape)


def below(key: Key, shape: tuple[int, ...], limit: int) -> np.ndarray:
    """`jax.random.randint` from 0: two random words, reduced in 32-bit arithmetic."""
    high, low = (np.bitwise_xor(*_encrypted(half, math.prod(shape))) for half in split(key, 2))
    carry = (2**16 % limit) ** 2 % _WORD % limit
    return ((high % limit * carry + low % limit) % limit).astype(np.int32).reshape(shape)
