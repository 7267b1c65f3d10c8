"""The result of decoding: the states of the summed variables, by name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sumout._base.arrays import Array, usual_promotion
from sumout.algebra._expression import Expression
from sumout.algebra._graph import bottom_up
from sumout.algebra._markov import Chain
from sumout.algebra._names import Fresh, align, listed
from sumout.algebra._term import Tensor, Term, as_term, joint_sizes


class Choice(NamedTuple):
    """A variable's state, and where it is in use. A chain's path `extends` the choice of one of its ends."""

    state: Tensor
    active: Tensor
    extends: Tensor | None = None


# None stands for a sum that the expression uses several times at once, and so has no single state.
type Choices = Mapping[Term, Mapping[str, Choice | None]]


@usual_promotion()
def pointwise(function: Callable[..., Array], *operands: Any) -> Tensor:
    """Apply a function now, with axes matched by name."""
    terms = [as_term(operand) for operand in operands]
    names = list(joint_sizes(terms))
    return Tensor._of(function(*(align(t.evaluate(*t.names), t.names, names) for t in terms)), names)


class States(Mapping[str, Tensor]):
    """For each summed name, a Tensor of states with the sample axes, the root's names and its plates.

    A name that is summed in several places is not a key. `states[name, term]` gives the one summed by
    `term`, or nearest beneath it. A state is -1 where its variable takes no part.
    """

    def __init__(self, expression: Expression, choices: Choices, valid: Array) -> None:
        self._expression, self._choices, self._valid = expression, choices, valid
        self._by_name: dict[str, list[Choice | None]] = {}
        self._extended: dict[tuple[str, Tensor], Choice] = {}
        made = [(name, choice) for by_name in choices.values() for name, choice in by_name.items()]
        for name, choice in made:
            if choice is not None and choice.extends is not None:
                self._extended[name, choice.extends] = choice
        for name, choice in made:
            if not isinstance(name, Fresh) and (choice is None or (name, choice.state) not in self._extended):
                self._by_name.setdefault(name, []).append(choice)

    def __getitem__(self, key: str | tuple[str, Term]) -> Tensor:
        name, matches = (
            (key[0], self._beneath(*key)) if isinstance(key, tuple) else (key, self._by_name.get(key))
        )
        if not matches:
            raise KeyError(
                f"No variable {name!r} is summed there. The summed names: {listed(self._by_name)}."
            )
        if len(matches) > 1:
            raise KeyError(
                f"The name {name!r} is summed in {len(matches)} places. Say which with "
                f"`states[{name!r}, term]`, where `term` is the result of the sum."
            )
        if (choice := matches[0]) is None:
            raise KeyError(
                f"The sum over {name!r} is used several times in one product, so it has no single state. "
                "Build the sum once for each use, or put it in a plate."
            )
        states = pointwise(jnp.where, choice.active & self._valid, choice.state, -1)
        names = list(dict.fromkeys([*choice.state.names, *states.names]))
        return Tensor._of(states.evaluate(*names), _spelt_out(names))

    def _beneath(self, name: str, term: Term) -> list[Choice | None]:
        expression, matches = self._expression, list[Choice | None]()

        def sums(other: Term) -> bool:
            return name in (other.steps.names[1:] if isinstance(other, Chain) else getattr(other, "over", ()))

        def as_written(other: Term) -> Sequence[Term]:
            return () if sums(other) or name in self._choices.get(other, ()) else expression.written[other]

        for nearest in bottom_up(expression.versions(term)[:1], as_written):
            if not as_written(nearest):
                made = (self._choices.get(other, {}) for other in expression.computing(nearest))
                matches += [choices[name] for choices in made if name in choices]
        return [choice and self._extended.get((name, choice.state), choice) for choice in matches]

    def __iter__(self) -> Iterator[str]:
        return (
            name for name, matches in self._by_name.items() if len(matches) == 1 and matches[0] is not None
        )

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<states of {listed(self._by_name)}>"


def _flatten(states: States) -> tuple[list[Tensor], tuple[str, ...]]:
    return list(states.values()), tuple(states)


def _as_dict(names: tuple[str, ...], values: Any) -> Any:
    """States that leave a JAX transformation no longer have their expression."""
    return dict(zip(names, values, strict=True))


jax.tree_util.register_pytree_node(States, _flatten, _as_dict)


def _spelt_out(names: Sequence[str]) -> list[str]:
    """Plain strings for private names. A second axis with the same spelling gets a prime."""
    plain: list[str] = []
    for name in map(str, names):
        while name in plain:
            name += "'"
        plain.append(name)
    return plain
