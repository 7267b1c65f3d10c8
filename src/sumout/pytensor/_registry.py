"""The table of conversions, keyed by the class of an Op, and those registered with PyTensor itself."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.scalar import ScalarOp
from pytensor.tensor.random.op import RandomVariable

# A rule takes a `Call` and the node's input values, and returns a value or a list of values.
type Rule = Callable[..., Any]
type Folds = Literal["always", "for shapes", "never"]

# A subclass that overrides one of these computes something else than its parent does.
_IMPLEMENTATION = ("perform", "impl", "rng_fn", "rng_fn_scipy", "build_inner_graph")


@dataclass(frozen=True)
class Conversion:
    """How one node runs under JAX."""

    rule: Rule
    static: tuple[int, ...] = ()
    """The inputs that must be concrete."""
    static_is_data: bool = False
    """The static inputs are data, such as a mask: run on the host rather than compile for each value."""
    on_host: bool = False
    """JAX cannot run the node; the rule calls back to the host."""
    folds: Folds = "always"
    """When concrete inputs go to the Op's own `perform` instead of the rule."""
    falls_back: bool = True
    """If the rule raises, the host may try instead."""
    condition: int | None = None
    """An input to make static before the node is left to the host."""
    inner: tuple[Any, ...] = ()
    """The lowered `Graph` of each loop body or branch."""


type Planner = Callable[[Apply], Conversion | None]

# A class of an optional package is listed by its dotted name, so that it need not be imported.
type Table[T] = dict[type | str, T]

# The entry for `object` is the last resort, and takes any node.
planners: Table[Planner] = {}


def plans[P: Planner](*classes: type | str) -> Callable[[P], P]:
    """Register a function that gives a node's conversion, or None if the host must run it."""

    def register(planner: P) -> P:
        planners.update(dict.fromkeys(classes, planner))
        return planner

    return register


def converts[R: Rule](*classes: type, static: Sequence[int] | slice = (), **options: Any) -> Callable[[R], R]:
    """Register a rule that serves every node of these classes. `options` go to its `Conversion`."""

    def register(rule: R) -> R:
        @plans(*classes)
        def plan(node: Apply) -> Conversion:
            inputs = range(len(node.inputs))
            positions = inputs[static] if isinstance(static, slice) else [inputs[i] for i in static]
            return Conversion(rule, tuple(positions), **options)

        return rule

    return register


def inherited[T](table: Table[T], op: Op) -> T | None:
    """The entry of the Op's nearest class, unless a subclass on the way changes what it computes."""
    for cls in type(op).__mro__[:-1]:
        for key in (cls, f"{cls.__module__}.{cls.__qualname__}"):
            if key in table:
                return table[key]
        if any(name in vars(cls) for name in _IMPLEMENTATION):
            break
    return None


def planner_of(op: Op) -> Planner | None:
    # These two families keep tables of their own.
    family = next((planners[cls] for cls in (RandomVariable, ScalarOp) if isinstance(op, cls)), None)
    return inherited(planners, op) or family


def stock_converter(op: Op) -> Callable[..., Any] | None:
    """What another package has registered for the Op with PyTensor's `jax_funcify`."""
    # Importing the dispatcher would set `jax_enable_x64`. Whoever registered with it has imported it.
    dispatch = sys.modules.get("pytensor.link.jax.dispatch.basic")
    if dispatch is None:
        return None
    converter = inherited(dict(dispatch.jax_funcify.registry), op)
    is_builtin = (getattr(converter, "__module__", None) or "").startswith("pytensor.")
    return None if is_builtin else converter


def stock_rule(op: Op, node: Apply) -> Rule | None:
    """The rule that the Op's `stock_converter` gives for this node."""
    if (converter := stock_converter(op)) is None:
        return None
    try:
        function = converter(op, node=node)
    except NotImplementedError:
        return None
    return lambda call, *inputs: function(*inputs)
