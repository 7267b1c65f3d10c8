"""Find the compiled libraries, and register the one that suits this processor with XLA."""

import ctypes
import functools
from pathlib import Path

import jax

# Each processor that has one of these has those before it.
_INSTRUCTION_SETS = ("baseline", "avx2", "avx512")


def _path(instruction_set: str) -> Path:
    return Path(__file__).with_name(f"libsumout_{instruction_set}.so")


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """Those that were built and that this processor has, the fastest last. Empty if nothing was built."""
    if not (baseline := _path("baseline")).exists():
        return ()
    supported = _INSTRUCTION_SETS[: ctypes.CDLL(baseline).sumout_instruction_sets()]
    return tuple(name for name in supported if _path(name).exists())


@functools.cache
def _registered(instruction_set: str) -> str:
    name, handler = f"sumout_sweep_{instruction_set}", ctypes.CDLL(_path(instruction_set)).sumout_sweep
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return name


def target() -> str:
    """The name of the FFI target."""
    return _registered(instruction_sets()[-1])
