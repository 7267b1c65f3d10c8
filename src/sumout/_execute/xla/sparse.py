"""The executor protocol on a circuit, in log space, with work in proportion to the terms of its patterns."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from sumout._base.arrays import Array, usual_promotion
from sumout._base.indexing import index_dtype
from sumout._base.semiring import (
    all_but_each,
    finite_or_zero,
    log_sum_into,
    logsumexp,
    safe_log,
    segment_logsumexp,
    segment_weights,
)
from sumout._base.text import counted
from sumout._execute.protocol import Cost
from sumout._execute.xla.circuit import Loop, make_circuit
from sumout._execute.xla.logspace import draw
from sumout._execute.xla.sweeps import derivative
from sumout._plan.sparsity import Sparsity
from sumout._plan.tree import EliminationTree


class _Step(NamedTuple):
    """Gates side by side. `reads`, of (gates, inflows, terms), are offsets from the inflows' `bases`.

    `outputs` index a flat array of (gates, size + 1), and `message` has each gate's entries in the buffer,
    of (gates, size + 1), or past its end.
    """

    reads: Array
    bases: Array
    outputs: Array
    message: Array
    copies: Array

    def inflows(self, buffer: Array) -> Array:
        return _read(buffer, self.bases[..., None] + self.reads)

    def of_message(self, buffer: Array, padding: float) -> Array:
        """For each term, the buffer's value at the entry that it adds to."""
        return _read(buffer.at[self.message].get(mode="fill", fill_value=padding).ravel(), self.outputs)


def _read(values: Array, index: Array) -> Array:
    return jnp.asarray(values).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _added(values: Array, index: Array, terms: Array) -> Array:
    return values.at[index].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)


class SparseExecutor:
    """An `Executor` for any backend, on one device. Raises IntractableError if it would exceed the budget."""

    name = "xla"

    def __init__(self, tree: EliminationTree, sparsity: Sparsity, dtype: np.dtype) -> None:
        self.tree, self.dtype, self.circuit = tree, np.dtype(dtype), make_circuit(tree, sparsity)
        self._sparsity = sparsity
        self._sizes = np.array([math.prod(group.stored_shape) for group in tree.groups], int)
        self._messages = int(self.circuit.sizes.sum())
        self._ends = self._messages + np.cumsum([0, *(self._sizes * [group.width for group in tree.groups])])
        loops = self.circuit.loops
        self._stored = 2 * int(self._ends[-1]) + sum(
            x.reads.size + 2 * x.per_step + x.items.size for x in loops
        )
        self.tree.require_room(self._stored)
        self._roots = self.circuit.starts[np.flatnonzero(tree.parent < 0)]
        self._total = jax.custom_jvp(lambda tables: self.forward(tables)[0])
        self._total.defjvp(self._total_jvp, symbolic_zeros=True)

    def cost(self) -> Cost:
        work, steps = int(self._sparsity.work(self.tree.sizes).sum()), []
        for loop in self.circuit.loops:
            ids = self.circuit.variables[loop.gates].ravel()
            what = f"sum out {self.tree.variables.describe(ids)}" if (ids >= 0).any() else "join partial sums"
            steps.append(
                f"{what} in {counted(len(loop.gates), 'step')}; up to {loop.reads.shape[2]:,} terms each"
            )
        return Cost(work, self._stored, work, self._stored, None, steps)

    def total(self, tables: Sequence[Array], again: Partial | None = None) -> Array:
        return self._total(list(tables))

    @usual_promotion()
    def _total_jvp(self, primals: Any, tangents: Any) -> tuple[Array, Array]:
        total, buffer = self.forward(*primals)
        return total, derivative(total, [self._by_group(self._backward(buffer, by_state=False))], tangents)

    def maximum(self, tables: Sequence[Array]) -> Array:
        return self.forward(lax.stop_gradient(tables), maximize=True)[0]

    def marginals(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        blocks, (total, buffer) = self.tree.variables.blocks, self.forward(tables)
        stops = np.cumsum([math.prod(block.shape) * block.size for block in blocks])
        parts = jnp.split(self._backward(buffer, by_state=True)[self._ends[-1] :], stops)
        return total, [x.reshape(*block.shape, block.size) for x, block in zip(parts, blocks, strict=False)]

    def factor_marginals(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        return jax.value_and_grad(self.total)(list(tables))

    def mode(self, tables: Sequence[Array]) -> tuple[Array, list[Array]]:
        total, buffer = self.forward(lax.stop_gradient(tables), maximize=True)
        return total, self._decode(buffer, None)

    def sample(self, tables: Sequence[Array], keys: Array) -> tuple[Array, list[Array]]:
        total, buffer = self.forward(lax.stop_gradient(tables))
        return total, jax.vmap(functools.partial(self._decode, buffer))(keys)

    def _bases(self, loop: Loop) -> np.ndarray:
        """Where each inflow starts in the buffer, which has the messages and then the tables' columns."""
        groups, is_message = self.tree.groups, loop.sources < 0
        columns = [
            end + size * x.columns.astype(int)
            for x, end, size in zip(groups, self._ends, self._sizes, strict=False)
        ]
        firsts = np.cumsum([len(self.circuit.starts), *map(len, columns)])
        index = np.where(is_message, loop.items % firsts[0], firsts[loop.sources] + loop.items)
        return np.concatenate([self.circuit.starts, *columns])[index].astype(index_dtype(2 * self._ends[-1]))

    def _by_group(self, buffer: Array) -> list[Array]:
        parts = zip(self.tree.groups, jnp.split(buffer, self._ends)[1:], strict=False)
        return [x.reshape(group.width, -1).T.reshape(*group.stored_shape, group.width) for group, x in parts]

    def _run(self, loop: Loop, body: Callable, start: Any, rows: Any = None, reverse: bool = False) -> Any:
        """Scan `body(carry, step, row)` over a loop."""
        circuit, bases, entries = self.circuit, self._bases(loop), np.arange(loop.size + 1, dtype=np.int32)
        lanes = np.arange(loop.gates.shape[1], dtype=np.int32)[:, None] * len(entries)
        sizes = np.where(loop.gates < 0, 0, circuit.sizes[loop.gates])
        by_gate = (x.astype(bases.dtype) for x in (loop.kinds, circuit.starts[loop.gates], sizes))

        def advance(carry: Any, given: Any) -> Any:
            kinds, starts, sizes, bases, copies, row = given
            reads, outputs = (_read(x, kinds) for x in (loop.reads, loop.outputs))
            message = jnp.where(
                entries < sizes[:, None], starts[:, None] + entries, jnp.iinfo(bases.dtype).max
            )
            return body(carry, _Step(reads, bases, lanes + outputs, message, copies[:, None]), row)

        given = (*by_gate, bases, circuit.copies[loop.gates].astype(self.dtype), rows)
        return lax.scan(advance, start, given, reverse=reverse)

    def forward(self, tables: Sequence[Array], maximize: bool = False) -> tuple[Array, Array]:
        """log Z, and the buffer. Each message peaks at zero, which keeps its differences accurate."""

        def advance(buffer: Array, step: _Step, _: None) -> tuple[Array, Array]:
            logs, count = _summed(step.inflows(buffer)), step.message.size
            if maximize:
                message = jax.ops.segment_max(logs.ravel(), step.outputs.ravel(), count)
            else:
                message = segment_logsumexp(logs, step.outputs, count)
            message = message.reshape(step.message.shape)[:, :-1]
            offset = message.max(1, keepdims=True)
            buffer = buffer.at[step.message[:, :-1]].add(message - finite_or_zero(offset), mode="drop")
            return buffer, jnp.where(step.copies > 0, step.copies * offset, 0).sum()

        values = [jnp.moveaxis(table, -1, 0).ravel() for table in tables]
        buffer, total = (
            jnp.concatenate([jnp.zeros(self._messages, self.dtype), *values]),
            np.zeros((), self.dtype),
        )
        for loop in self.circuit.loops:
            buffer, offsets = self._run(loop, advance, buffer)
            total += offsets.sum()
        # No term reads an entry that a pattern rules out, where infinity or NaN plus minus infinity is NaN.
        is_partial = any(terms.is_partial for terms in self._sparsity.terms)
        is_nan = jnp.stack([(~(x < np.inf) if is_partial else jnp.isnan(x)).any() for x in values]).any()
        return jnp.where(is_nan, np.nan, total), buffer

    def _backward(self, buffer: Array, by_state: bool) -> Array:
        """The marginal of each entry of the buffer; and after those, if asked, of each variable's states."""
        sizes, end = self.tree.variables.sizes, int(self._ends[-1])
        firsts = end + np.cumsum(sizes) - sizes

        def retreat(loop: Loop, marginals: Array, step: _Step, row: Any) -> tuple[Array, None]:
            weights, sums, _ = segment_weights(_summed(step.inflows(buffer)), step.outputs, step.message.size)
            joint = (
                weights * step.of_message(marginals, 0) / _read(jnp.where(sums == 0, 1, sums), step.outputs)
            )
            # Normalising each gate anew lets no rounding build up along a chain.
            mass = joint.sum(1, keepdims=True)
            joint *= step.copies / jnp.where(mass == 0, 1, mass)
            index = step.bases[..., None] + step.reads
            if by_state:
                states = row[0][:, None] + _read(loop.states, row[1])
                index = jnp.concatenate([index, states[:, None].astype(index.dtype)], 1)
            return _added(marginals, index, jnp.broadcast_to(joint[:, None], index.shape)), None

        marginals = jnp.zeros(end + by_state * int(sizes.sum()), self.dtype).at[self._roots].set(1)
        for loop in reversed(self.circuit.loops):
            rows = (firsts[self.circuit.variables[loop.gates]], loop.kinds) if by_state else None
            marginals = self._run(loop, functools.partial(retreat, loop), marginals, rows, reverse=True)[0]
        return marginals

    def adjoints(self, tables: Sequence[Array], wanted: Sequence[int]) -> tuple[Array, list[Array]]:
        """Each message, and each factor that is wanted, has one reader, which writes its adjoint."""
        groups, starts = self.tree.groups, np.full(len(self._sizes) + 1, -1)
        distinct = np.unique(np.array(wanted, int))
        ends = self._messages + np.cumsum([0, *(self._sizes[i] * len(groups[i].scopes) for i in distinct)])
        self.tree.require_room(self._stored + int(ends[-1]))
        starts[distinct], (total, buffer) = ends[:-1], self.forward(tables)

        def retreat(most: int, adjoints: Array, step: _Step, row: Any) -> tuple[Array, None]:
            inflows, after = step.inflows(buffer), step.of_message(adjoints, -np.inf)
            mass = logsumexp(_summed(inflows) + after, 1)[:, None]
            others = all_but_each(lax.add, 0, inflows.swapaxes(1, 2)).swapaxes(1, 2)
            others += (after + safe_log(step.copies) - finite_or_zero(mass))[:, None]
            lanes = np.arange(step.bases.size).reshape(*step.bases.shape, 1) * most
            own = segment_logsumexp(others, lanes + step.reads, lanes.size * most).reshape(
                *step.bases.shape, most
            )
            index = jnp.where(
                np.arange(most) < row[1][..., None], row[0][..., None] + np.arange(most), ends[-1]
            )
            return adjoints.at[index].add(own, mode="drop"), None

        adjoints = jnp.zeros(ends[-1], self.dtype)
        for loop in reversed(self.circuit.loops):
            is_message, gates = loop.sources < 0, np.where(loop.sources < 0, loop.items, -1)
            sizes = np.where(is_message, self.circuit.sizes[gates], np.append(self._sizes, 0)[loop.sources])
            bases = np.where(
                is_message, self.circuit.starts[gates], starts[loop.sources] + loop.items * sizes
            )
            rows = bases, np.where((gates >= 0) | (starts[loop.sources] >= 0), sizes, 0)
            adjoints = self._run(loop, functools.partial(retreat, int(sizes.max())), adjoints, rows, True)[0]
        found = {}
        for i, values in zip(distinct.tolist(), jnp.split(adjoints, ends)[1:], strict=False):
            by_factor = values.reshape(-1, self._sizes[i]).T.reshape(*groups[i].stored_shape, -1)
            found[i] = log_sum_into(by_factor, groups[i].columns, groups[i].width)
        return total, [found[i] for i in wanted]

    def _decode(self, buffer: Array, key: Array | None) -> list[Array]:
        """Each gate picks a term of the entry that its reader picked: a draw, or with no key the largest."""
        circuit, variables = self.circuit, self.tree.variables

        def retreat(loop: Loop, picked: Array, row: Any) -> tuple[Array, Array]:
            gates, kinds, senders, bases, uniforms = row
            firsts = jnp.asarray(loop.firsts)
            terms = firsts[kinds, picked[gates]] + np.arange(np.diff(loop.firsts).max())[:, None]
            reads = jnp.asarray(loop.reads).at[kinds, :, terms].get(mode="clip")
            logs = _read(buffer, bases + reads).sum(-1)
            logs = jnp.where(terms < firsts[kinds, picked[gates] + 1], logs, -np.inf)
            which = (logs.argmax(0) if uniforms is None else draw(logs, uniforms), np.arange(len(gates)))
            return picked.at[senders].set(reads[which]), jnp.asarray(loop.states)[kinds, terms[which]]

        picked, states = jnp.zeros(len(circuit.starts), np.int32), jnp.zeros(len(variables) + 1, np.int32)
        for i, loop in reversed(list(enumerate(circuit.loops))):
            uniforms = (
                key
                if key is None
                else jax.random.uniform(jax.random.fold_in(key, i), loop.gates.shape, self.dtype)
            )
            rows = (
                loop.gates,
                loop.kinds,
                np.where(loop.sources < 0, loop.items, -1),
                self._bases(loop),
                uniforms,
            )
            picked, found = lax.scan(functools.partial(retreat, loop), picked, rows, reverse=True)
            states = states.at[circuit.variables[loop.gates]].set(found)
        parts = jnp.split(states, variables.starts[1:])
        return [x.reshape(block.shape) for x, block in zip(parts, variables.blocks, strict=False)]


def _summed(inflows: Array) -> Array:
    """Along axis 1. XLA fuses a short sum that is written out."""
    return (
        functools.reduce(jnp.add, jnp.unstack(inflows, axis=1)) if inflows.shape[1] <= 8 else inflows.sum(1)
    )
