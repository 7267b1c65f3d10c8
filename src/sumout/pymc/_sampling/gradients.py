"""The two ways in which nutpie gets the value and gradient of a JAX function: directly, or through Python."""

import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from nutpie.compile_pymc import CompiledPyMCModel
from nutpie.compiled_pyfunc import from_pyfunc

from sumout._execute import native
from sumout._marginal.gradient import deferring_limits
from sumout.pymc._evaluator import NonFiniteGradients, value_and_gradient

type LogDensity = Callable[[Array], Array]
type Start = Callable[[int], np.ndarray]

_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "new": (_POINTER, _SIZE, _POINTER),
    "delete": (None, _POINTER),
    "lane": (_POINTER, _POINTER, _SIZE),
    "close": (None, _POINTER),
    "ended": (None, _POINTER),
    "evaluate": (ctypes.c_int64, _SIZE, _POINTER, _POINTER, _POINTER, _POINTER),
}


def gradients_of(function: LogDensity, size: int, threads: int, mesh: Mesh | None) -> "Relay | Callback":
    """The fastest way that is open, for a function of a vector that so many threads call at once."""
    device = jax.config.jax_default_device or jax.default_backend()
    if _library() is not None and mesh is None and getattr(device, "platform", device) == "cpu":
        return Relay(function, size, threads)
    return Callback(function, size, mesh)


class Callback:
    """Each gradient goes through Python. Chains take JAX's devices in turn, unless there is a mesh."""

    def __init__(self, function: LogDensity, size: int, mesh: Mesh | None) -> None:
        self.non_finite, self._size = NonFiniteGradients(size), size
        self._compiled = value_and_gradient(function, mesh)
        by_device = jax.local_device_count() > 1 and mesh is None
        self._devices = itertools.cycle(jax.local_devices()) if by_device else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def __call__(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        result = self._compiled(position)
        self.non_finite.note(position, result)
        return float(result[0]), result[1:]

    def _for_chain(self) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
        if self._devices is None:
            return self
        device = next(self._devices)

        def on_device(position: np.ndarray) -> tuple[float, np.ndarray]:
            with jax.default_device(device):
                return self(position)

        return on_device

    def for_nutpie(self, start: Start) -> Any:
        return from_pyfunc(
            self._size,
            self._for_chain,
            lambda *seeds_and_chain: lambda position: {"position": position},
            [np.dtype(float)],
            [(self._size,)],
            ["position"],
            make_initial_point_fn=start,
        )


@functools.cache
def _library() -> Any:
    """The functions of `relay.cc`, or None if sumout was installed without a compiler."""
    if not (path := Path(native.__file__).with_name("libsumout_relay.so")).exists():
        return None
    library = ctypes.CDLL(path)
    for name in ("sumout_relay_await", "sumout_relay_fetch", "sumout_relay_deliver"):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    functions = {
        name: ctypes.CFUNCTYPE(*types)((f"sumout_relay_{name}", library))
        for name, types in _SIGNATURES.items()
    }
    return SimpleNamespace(**functions, expand=library.sumout_relay_expand)


def _loop(function: LogDensity, size: int, lane: Array) -> Array:
    """The program that `relay.cc` describes."""

    def call(name: str, shape: tuple[int, ...], dtype: Any) -> Callable[..., Any]:
        result = jax.ShapeDtypeStruct(shape, dtype)
        return jax.ffi.ffi_call(f"sumout_relay_{name}", result, has_side_effect=True)

    def body(lane: Array) -> Array:
        value, gradient = jax.value_and_grad(function)(call("fetch", (size,), float)(lane))
        return call("deliver", (), np.uint64)(lane, value.astype(float), gradient)

    return jax.lax.while_loop(call("await", (), bool), body, lane)


class Relay:
    """nutpie's threads run the compiled program themselves, through a C function. It works inside `with`.

    If the program fails, so does every later call, and the `with` block raises the program's error.
    """

    def __init__(self, function: LogDensity, size: int, threads: int) -> None:
        self.non_finite, self._size, self._count = NonFiniteGradients(size), size, threads
        self._native = _library()
        self._address = self._native.new(threads, self.non_finite.highest.ctypes.data)
        if self._address is None:
            raise MemoryError
        weakref.finalize(self, self._native.delete, self._address).atexit = False
        with jax.enable_x64(True), deferring_limits():
            self._program = jax.jit(functools.partial(_loop, function, size)).lower(np.uint64(0)).compile()

    def __enter__(self) -> Self:
        self._threads = ThreadPoolExecutor(self._count, "sumout-relay")
        self._lanes = [self._threads.submit(self._run, index) for index in range(self._count)]
        return self

    def __exit__(self, *error: object) -> None:
        self._native.close(self._address)
        self._threads.shutdown()
        for lane in self._lanes:
            if (failure := lane.exception()) is not None:
                raise failure from None

    def _run(self, index: int) -> None:
        lane = self._native.lane(self._address, index)
        try:
            with jax.enable_x64(True):
                self._program(np.uint64(lane)).block_until_ready()
        finally:
            self._native.ended(lane)

    def __call__(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        position, gradient, value = (
            np.array(position, float).reshape(self._size),
            np.empty(self._size),
            np.empty(()),
        )
        addresses = [x.ctypes.data for x in (position, gradient, value)]
        if self._native.evaluate(self._size, *addresses, self._address) < 0:
            raise RuntimeError("The compiled log density is no longer running.")
        return float(value), gradient

    def for_nutpie(self, start: Start) -> Any:
        """nutpie's model for C functions, which it was made to get from Numba."""
        evaluate, expand = (
            SimpleNamespace(address=ctypes.cast(function, _POINTER).value)
            for function in (self._native.evaluate, self._native.expand)
        )
        shape = (self._size,)
        return CompiledPyMCModel(
            compiled_logp_func=evaluate,
            compiled_expand_func=expand,
            user_data=np.ctypeslib.as_array((ctypes.c_byte * 1).from_address(self._address)),
            logp_func=self,  # kept alive for as long as nutpie may call it
            expand_func=None,
            initial_point_func=start,
            shape_info=(["position"], [slice(0, self._size)], [shape]),
            n_expanded=self._size,
            _n_dim=self._size,
            _shapes={"position": shape},
            _coords={},
            dims={},
            shared_data={},
            shared_var_keys={},
        )
