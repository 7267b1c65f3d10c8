"""NumPy generators to JAX keys and back. A generator itself never enters JAX."""

import hashlib
from typing import Any

import jax
import numpy as np

# On a CPU this makes bits three times as fast as JAX's default, and compiles sooner.
KEY_IMPLEMENTATION = "philox4x32"


def as_generator(value: Any) -> np.random.Generator:
    """Accept a legacy `RandomState`, and the state dictionaries that PyTensor lets through."""
    if isinstance(value, np.random.Generator):
        return value
    if isinstance(value, np.random.RandomState):
        return np.random.default_rng(value)  # type: ignore[arg-type]
    if isinstance(value, dict):
        bits = getattr(np.random, value["bit_generator"])()
        bits.state = value
        return np.random.Generator(bits)
    raise TypeError(
        f"Expected a NumPy Generator, got {type(value).__name__}. Use np.random.default_rng(seed)."
    )


def _state_bytes(state: Any) -> bytes:
    if isinstance(state, dict):
        return b",".join([_state_bytes(item) for item in state.values()])
    return state.tobytes() if isinstance(state, np.ndarray) else str(state).encode()


def key_words(generator: np.random.Generator) -> np.ndarray:
    """The data of a key that depends on the generator's whole state, which is left as it was."""
    digest = hashlib.blake2b(_state_bytes(generator.bit_generator.state), digest_size=8).digest()
    return np.frombuffer(digest, "<u4")


def wrap_key(words: Any) -> jax.Array:
    return jax.random.wrap_key_data(words, impl=KEY_IMPLEMENTATION)


def advanced(generator: np.random.Generator, words: np.ndarray) -> np.random.Generator:
    """A generator of the same kind that follows `generator`, whose key has become `words`."""
    # The old state goes in too, so that the stream is not squeezed through a 64-bit key.
    bits = generator.bit_generator
    digest = hashlib.blake2b(_state_bytes(bits.state) + words.tobytes(), digest_size=16).digest()
    return np.random.Generator(type(bits)(np.frombuffer(digest, "<u4")))
