"""Follow a view of a value back through the program that makes it, to find the classes of its rows."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sumout import dtypes
from sumout._base.arrays import Array, is_known, usual_promotion
from sumout._base.labels import numbered
from sumout._ir import axes, rules
from sumout._ir.carries import moved_operands
from sumout._ir.elementwise import ADD, MULTIPLY, SELECT, op_of
from sumout._ir.primitives import ELEMENTWISE, JOINS, PASSIVE
from sumout._ir.program import Program, Step
from sumout._optimize.derivatives import without_derivative
from sumout._optimize.patterns import facts, nodes, views
from sumout._optimize.patterns.nodes import Node, Recipe, Request, Rows, Source, Work
from sumout._optimize.patterns.views import Offsets, View

# No array on the host gets more entries than this, unless it is a part of a constant.
MAX_ROWS = 2**23
# Values further than this from a table are computed whole, which keeps Python's stack short.
_MAX_DEPTH = 100
_WRITES = {"scatter-add": ("add", ADD), "scatter-mul": ("mul", MULTIPLY)}


class _OpaqueError(Exception):
    """A value within a custom derivative would have to be computed whole."""


class Walk:
    """The classes of views of a program's values.

    In the body or the rule of a `custom_jvp`, `given(position, view)` has those of the inputs. Without
    `keeps_rules`, such a call stands for its body. If it `assumes` so of a primitive, a result that has one
    value or else is NaN counts as having that value, and is listed in `assumed`.
    """

    def __init__(
        self,
        program: Program,
        given: Callable[[int, View], Rows] | None = None,
        keeps_rules: bool = True,
        assumes: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self.program, self._given, self._keeps_rules = program, given, keeps_rules
        self._steps = {var: (step, i) for step in program.steps for i, var in enumerate(step.outputs)}
        self._found: dict[Hashable, Rows] = {}
        self._depth, self._assumes, self.assumed = 0, assumes, list[Request]()

    @functools.cached_property
    def largest(self) -> dict[int | None, int]:
        """For each result of a step, the entries of the largest array on the way to it."""
        found: dict[int | None, int] = {}
        for step in self.program.steps:
            sizes = [*(kind.size for kind in step.result_types), *(found.get(x, 0) for x in step.inputs)]
            found.update(dict.fromkeys(step.outputs, max(sizes, default=0)))
        return found

    def rows(self, var: Any, view: View) -> Rows:
        var, view = self._origin(var, view)
        view, which = view.distinct
        if (key := (var, view.key)) not in self._found:
            self._depth += 1
            try:
                self._found[key] = self._new(var, view)
            finally:
                self._depth -= 1
        return self._found[key] if which is None else self._found[key].take(which)

    def _origin(self, var: Any, view: View) -> tuple[Any, View]:
        """The earliest value from which these entries are only copied."""
        while var in self._steps:
            step, result = self._steps[var]
            if step.name in PASSIVE:
                var = step.inputs[result]
            elif step.inputs and moved_operands(step) == range(1) and step.name not in JOINS:
                index = lambda i, own, step=step: self._offsets(step.inputs[i], own)  # noqa: E731
                is_cast = step.name == "convert_element_type"
                if (earlier := view if is_cast else views.source(step, result, view, index)) is None:
                    break
                var, view = step.inputs[0], earlier
            else:
                break
        return var, view

    def _offsets(self, var: Any, view: View) -> Offsets | None:
        """The integers at a view, if they are known. Discovery leaves the sums of large indices undone."""
        var, view = self._origin(var, view)
        if is_known(self.program.constants.get(var)):
            return views.read(self.program.constants[var], view)
        step, _ = self._steps.get(var, (None, 0))
        if step is None or step.name not in ("add", "convert_element_type"):
            return None
        if not all(dtypes.is_integer(kind.dtype) for kind in step.operand_types):
            return None
        own = self._operand_views(step, view) or []
        terms = [x for pair in zip(step.inputs, own, strict=False) if (x := self._offsets(*pair)) is not None]
        if len(terms) < len(step.inputs):
            return None
        rows, columns = (functools.reduce(np.add, x) for x in zip(*terms, strict=True))
        limits = np.iinfo(step.result_types[0].dtype)
        fits = limits.min <= rows.min() + columns.min() and rows.max() + columns.max() <= limits.max
        return Offsets(rows, columns) if fits else None

    def _new(self, var: Any, view: View) -> Rows:
        """For a view whose rows differ."""
        kind = self.program.types[var]
        if is_known(value := self.program.constants.get(var)):
            return nodes.constant(np.ascontiguousarray(nodes.take_view(value, view)))
        if self._given is not None and var in self.program.inputs:
            return self._given(self.program.inputs.index(var), view)
        found = self._by_rule(*self._steps[var], view) if var in self._steps else None
        if found is None and self._given is not None:
            raise _OpaqueError
        if found is None:
            count = len(view.rows)
            found = Rows(Node(facts.unknown(kind.dtype, count), len(view.columns)), np.arange(count))
        if self._given is None and found.node.source is None and not found.node.facts.certain.all():
            first = numbered([found.classes])[0]
            if len(first) == found.node.size:
                own = View(view.rows[first], view.columns[: found.node.width])
                found.node.source = Source(var, own, self.largest.get(var, kind.size))
        known = found.node.facts
        doubtful = (known.low == known.high) & ~known.exact
        if doubtful.any() and self._assumes(self._steps[var][0].name):
            self.assumed.append((found.node, np.flatnonzero(doubtful)))
            every = Rows(found.node, np.arange(found.node.size))
            sure = nodes.combined(known._replace(exact=known.exact | doubtful), lambda x: x, [every])
            return sure.take(found.classes)
        return found

    def _by_rule(self, step: Step, result: int, view: View) -> Rows | None:
        if self._depth > _MAX_DEPTH or not step.is_real:
            return None
        if step.name in ELEMENTWISE:
            return self._elementwise(step, view)
        if step.name in JOINS:
            return self._joined(step, view)
        if step.name in facts.REDUCERS:
            return self._reduced(step, view)
        if step.name in _WRITES or axes.scatter_sets(step):
            return self._written(step, view)
        if step.name == "custom_jvp_call":
            try:
                return self._custom(step, result, view)
            except _OpaqueError:
                pass
        return None

    def _operand_views(self, step: Step, view: View) -> list[View] | None:
        """For an element-wise step, in which axes of size 1 broadcast."""
        shape, given = step.result_types[0].shape, [kind.shape for kind in step.operand_types]
        if all(own == shape for own in given):
            return [view] * len(given)
        if (at := view.coordinates(shape)) is None:
            return None
        return [view if own == shape else view.at(at[: len(own)], own) for own in given]

    def _elementwise(self, step: Step, view: View) -> Rows | None:
        if (own := self._operand_views(step, view)) is None:
            return None
        dtype = step.result_types[0].dtype
        if step.name != "select_n":
            return nodes.elementwise(step.name, op_of(step), list(map(self.rows, step.inputs, own)), dtype)
        which = self.rows(step.inputs[0], own[0])
        cases = range(len(step.inputs) - 1)
        known = which.node.facts
        picked = np.where(known.certain, known.low.astype(int).clip(0, cases[-1]), -1)[which.classes]

        def case(i: int, rows: np.ndarray) -> Rows:
            whole = own[1 + i]
            part = whole if len(rows) == len(picked) else View(whole.rows[rows], whole.columns)
            return self.rows(step.inputs[1 + i], part)

        pieces = [(rows, case(i, rows)) for i in cases if len(rows := np.flatnonzero(picked == i))]
        if len(rows := np.flatnonzero(picked < 0)):
            operands = [which.take(rows), *(case(i, rows) for i in cases)]
            pieces.append((rows, nodes.elementwise(step.name, SELECT, operands, dtype)))
        return nodes.by_rows(pieces)

    def _joined(self, step: Step, view: View) -> Rows | None:
        if (found := views.pieces(step, view)) is None:
            return None
        parts = [(x.members, self.rows(step.inputs[x.operand], x.view)) for x in found[0]]
        return nodes.by_rows(parts) if found[1] else nodes.by_columns(parts)

    def _reduced(self, step: Step, view: View) -> Rows | None:
        shape, along = step.operand_types[0].shape, axes.worked_axes(step)
        at, count = view.coordinates(step.result_types[0].shape), math.prod(shape[axis] for axis in along)
        if at is None or count * len(view.rows) > MAX_ROWS:
            return None
        kept = iter(at)
        start = view.at([None if axis in along else next(kept) for axis in range(len(shape))], shape)
        rows = start.rows
        for axis in along:
            rows = np.add.outer(rows, np.arange(shape[axis]) * math.prod(shape[axis + 1 :]))
        return nodes.reduced(step.name, self.rows(step.inputs[0], View(rows.ravel(), start.columns)), count)

    def _written(self, step: Step, view: View) -> Rows | None:
        indices, updates = axes.indices_and_updates(step, step.inputs[1:])
        known = []
        for kind, var in ((self.program.types[x], x) for x in indices):  # type: ignore[index]
            everything = kind.size <= MAX_ROWS and View(np.arange(kind.size), np.zeros(1, int))
            if not everything or (own := self._offsets(var, everything)) is None:
                return None
            known.append(own.rows.reshape(kind.shape))
        if (layers := views.writes(step, view, known)) is None:
            return None
        result = self.rows(step.inputs[0], view)
        for hit, own_view in layers:
            written, others = self.rows(updates, own_view), np.delete(np.arange(len(view.rows)), hit)
            if step.name in _WRITES:
                operands = [result.take(hit), written]
                written = nodes.elementwise(*_WRITES[step.name], operands, step.result_types[0].dtype)
            result = nodes.by_rows([(others, result.take(others)), (hit, written)])
        return result

    def _custom(self, step: Step, result: int, view: View) -> Rows:
        operand = lambda i, own: self.rows(step.inputs[i], own)  # noqa: E731
        active = [
            i for i in rules.differentiable_operands(step) if step.inputs[i] not in self.program.constants
        ]
        if self._keeps_rules and active and result in rules.inexact_results(step):
            return _Call(step, result, view, active, operand).rows()
        body = rules.custom_body(step)
        return Walk(body, operand, keeps_rules=False).rows(body.outputs[result], view)


class _Call:
    """A view of a result of a `custom_jvp`, as a new one on the classes of its operands.

    Rows are equal, or constant, only if both the body and the rule say so.
    """

    def __init__(
        self, step: Step, result: int, view: View, active: list[int], operand: Callable[[int, View], Rows]
    ) -> None:
        body, rule = rules.custom_body(step), rules.tangents_if_linear(step, active)
        if rule is None:
            raise _OpaqueError
        self._view, self._operand, self._rule = view, operand, rule
        self._positions, self._count = [*range(len(step.inputs)), *active], len(step.inputs)
        self._derivative = rule.outputs[rules.inexact_results(step).index(result)]
        # For each node of an input: the operand's own node, and whether this stands for its tangent.
        self._outer: dict[Node, tuple[Node, bool]] = {}
        self._values = Walk(body, self._input, keeps_rules=False).rows(body.outputs[result], view)

    def _input(self, position: int, view: View) -> Rows:
        outer, is_tangent = self._operand(self._positions[position], view), position >= self._count
        known = outer.node.facts
        if is_tangent:
            known = facts.unknown(known.low.dtype, outer.node.size).but(known.pinned, 0)
        self._outer[node := Node(known, outer.node.width)] = outer.node, is_tangent
        return Rows(node, outer.classes)

    def _tangents(self, keeps_rules: bool) -> Rows:
        # A tangent that is zero in every state is summed over them all, which would keep every class in use.
        walk = Walk(self._rule, self._input, keeps_rules, assumes=lambda name: name == "reduce_sum")
        return walk.rows(self._derivative, self._view)

    def rows(self) -> Rows:
        (values, tangents), classes = nodes.joint([self._values, self._tangents(keeps_rules=False)])
        known, first = values.facts, numbered([classes])[0]
        width = max(values.node.width, tangents.node.width)
        is_fixed = tangents.facts.is_at(0) | (known.pinned & ~np.isfinite(known.low))
        known = facts.where(is_fixed, known, facts.unknown(known.low.dtype, len(first)))

        def recipe(chosen: np.ndarray) -> Recipe:
            value, plain = (Work([(x.node, x.classes[chosen])]) for x in (values, tangents))
            wanted: dict[Node, np.ndarray] = {}
            for work in (value, plain):
                for node in work.given:
                    outer = self._outer[node][0]
                    wanted[outer] = np.union1d(wanted.get(outer, work.chosen[node]), work.chosen[node])

            def run(work: Work, *pools: Sequence[Array]) -> Array:
                given = {}
                for node in work.given:
                    outer, is_tangent = self._outer[node]
                    place = np.searchsorted(wanted[outer], work.chosen[node])
                    given[node] = nodes.take_rows(pools[is_tangent][list(wanted).index(outer)], place)
                return jnp.broadcast_to(work.run(given)[0], (len(chosen), width))

            @jax.custom_jvp
            def on_pools(*pools: Array) -> Array:
                return run(value, pools)

            @on_pools.defjvp
            @usual_promotion()
            def _(pools: Sequence[Array], changes: Sequence[Array]) -> tuple[Array, Array]:
                # The calls within the rule have rules too, which may need more than was kept for them.
                again = self._tangents(keeps_rules=True)
                work = Work([(again.node, again.classes[first[chosen]])])
                if (again.classes[first][classes] == again.classes).all() and all(
                    np.isin(work.chosen[x], wanted.get(self._outer[x][0], [])).all() for x in work.given
                ):
                    return on_pools(*pools), run(work, pools, changes)
                return on_pools(*pools), run(plain, list(map(without_derivative, pools)), changes)

            return list(wanted.items()), on_pools

        return nodes.settled(Rows(Node(known, width, recipe), classes))
