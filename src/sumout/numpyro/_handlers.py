"""Effect handlers that run a model apart from its caller, and give values to its sites."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.primitives import Messenger, apply_stack, plate

from sumout import dtypes
from sumout.errors import SumoutError
from sumout.numpyro._first_steps import STEP, scan_from_any_start

type Message = dict[str, Any]
type Visit = Callable[[str, Message], Any]

_running = threading.RLock()  # NumPyro has one stack of handlers for all threads


class ModelCall(NamedTuple):
    """A model with its arguments."""

    model: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def __call__(self) -> Any:
        return self.model(*self.args, **self.kwargs)

    def with_jax_arrays(self) -> "ModelCall":
        def convert(x: Any) -> Any:
            return jnp.asarray(x) if isinstance(x, np.ndarray) and dtypes.is_numeric(x.dtype) else x

        args, kwargs = jax.tree.map(convert, (self.args, self.kwargs))
        return self._replace(args=args, kwargs=kwargs)


def is_scan(msg: Message) -> bool:
    return msg["type"] == "control_flow" and "history" in msg["kwargs"]


def is_reverse_scan(msg: Message) -> bool:
    return is_scan(msg) and msg["args"][-1]


def is_in_scan(msg: Message) -> bool:
    return STEP in msg["infer"]


def is_replayed(msg: Message) -> bool:
    """Whether this is a site of a `scan` or `cond` that has run, sent again with all its steps stacked."""
    return msg.get("_control_flow_done", False)


def is_subsample(msg: Message) -> bool:
    return msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0])


def latent_shape(msg: Message) -> tuple[int, ...]:
    return tuple(msg["fn"].shape(msg["kwargs"]["sample_shape"]))


def zeros_for(msg: Message) -> jax.Array:
    """A stand-in for a latent site whose value does not matter."""
    is_discrete = msg["fn"].support.is_discrete
    return jnp.zeros(latent_shape(msg), dtypes.default_int() if is_discrete else dtypes.default_float())


def _wrap_bodies(msg: Message, wrap: Callable[[Any], Any]) -> None:
    """A `scan` or `cond` hides its bodies from the handlers around it, so these are wrapped directly."""
    bodies = (0,) if is_scan(msg) else (1, 2)
    msg["args"] = tuple(wrap(x) if i in bodies else x for i, x in enumerate(msg["args"]))


class FullData(Messenger):
    """Makes each plate that subsamples take all its rows, in order."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            _wrap_bodies(msg, FullData)
        elif is_subsample(msg):
            msg["args"], msg["value"] = (msg["args"][0], None), jnp.arange(msg["args"][0])


class Visitor(Messenger):
    """Lets `visit(name, msg)` give a value to each site, also at each step of a `scan` and in a `cond`.

    `full_sizes` gains the size of each plate that subsamples.
    """

    def __init__(self, visit: Visit) -> None:
        super().__init__()
        self.visit, self.visited = visit, set[str]()
        self.full_sizes: dict[str, int] = {}

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            prefix = self._prefix()
            msg["kwargs"]["substitute_stack"].append(("substitute", functools.partial(self._value, prefix)))
            _wrap_bodies(msg, lambda body: _Plates(body, prefix, self.full_sizes))
            if is_scan(msg):
                msg["fn"] = functools.partial(scan_from_any_start, msg["fn"])
        elif msg.get("asked_by") is self:
            msg["stop"] = True
        elif not is_replayed(msg) and (value := self._value("", msg)) is not None:
            msg["value"] = dict(value) if msg["type"] == "mutable" and isinstance(value, dict) else value

    def _value(self, prefix: str, msg: Message) -> Any:
        if msg["type"] not in ("sample", "param", "mutable", "plate"):
            return None
        name = prefix + msg["name"]
        self.visited.add(name)
        if is_subsample(msg):
            self.full_sizes[name] = msg["args"][0]
        if msg["type"] == "sample" and is_in_scan(msg):
            return self._value_in_scan(name, msg)
        return self.visit(name, msg)

    def _value_in_scan(self, name: str, msg: Message) -> Any:
        fn, value_shape = msg["fn"], np.shape(msg["value"])
        if len(batch_shape := value_shape[: max(len(value_shape) - fn.event_dim, 0)]) > len(fn.batch_shape):
            # A scan stacks the steps in front, where they would meet the observations' own first axis.
            msg["fn"] = fn.expand(np.broadcast_shapes(batch_shape, fn.batch_shape))
        value = self.visit(name, msg)
        if value is not None and np.shape(value) == (0, *latent_shape(msg)):
            return jnp.zeros(latent_shape(msg), value.dtype)  # A scan of no steps has none to pick.
        return value

    def _prefix(self) -> str:
        """What `scope` handlers will put before the names in a body, which they see only once it has run."""
        question = {"type": "inspect", "name": "?", "value": (), "mask": None, "asked_by": self}
        return apply_stack(question)["name"].removesuffix("?")


class _Plates(Messenger):
    """Adds the plates of a body to a `Visitor`'s `full_sizes`."""

    def __init__(self, body: Callable[..., Any], prefix: str, full_sizes: dict[str, int]) -> None:
        super().__init__(body)
        self.prefix, self.full_sizes = prefix, full_sizes

    def process_message(self, msg: Message) -> None:
        if is_subsample(msg):
            self.full_sizes[self.prefix + msg["name"]] = msg["args"][0]


@contextlib.contextmanager
def plain_plates(but: Collection[str] = ()) -> Iterator[None]:
    """While NumPyro enumerates, it swaps each plate for one that needs a dimension set aside for it.

    It counts those from the sites that it can see, so only the plates `but` may be swapped.
    """
    if (swap := vars(plate).get("__new__")) is None:
        yield
        return

    def new(kind: type, name: str, *args: Any, **kwargs: Any) -> Any:
        is_seen = any(scoped.endswith(name) for scoped in but)
        return swap(kind, name, *args, **kwargs) if is_seen else object.__new__(kind)

    with mock.patch.object(plate, "__new__", new):
        yield


def run_apart(call: ModelCall, key: jax.Array, visitor: Visitor) -> dict[str, Message]:
    """The trace of a call that no outer handler sees."""
    try:
        with (
            _running,
            plain_plates(),
            handlers.block(),
            handlers.seed(rng_seed=key),
            handlers.trace() as trace,
            visitor,
        ):
            call()
    except jax.errors.TracerArrayConversionError as error:
        error.add_note("NumPy cannot take a site's value: write `jnp.asarray(x)[z]`, and use `jax.numpy`.")
        raise
    except jax.errors.JAXTypeError as error:
        error.add_note(
            "sumout traces the model as `jax.jit` does, so sites have no values there. Use `jnp.where` or "
            "NumPyro's `cond` in place of `if`, and keep shapes independent of the sites."
        )
        raise
    for name, site in trace.items():
        if site["type"] == "sample" and name not in visitor.visited:
            raise SumoutError(
                f"The site `{name}` is renamed between two levels of `scan` or `cond`, where it cannot be "
                "given a value. Move the `scope` into the innermost body."
            )
    return trace
