"""Run an equation several times while each `io_callback` in it is called only once."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive

from sumout._debug.intercept.callback import callback_transform
from sumout._debug.replay import bodies
from sumout._debug.replay.trace import Params


class Transcript:
    """Keeps what the callbacks answered, and after `rewind` gives the same answers again."""

    def __init__(self) -> None:
        self._answers: dict[Any, list[Any]] = collections.defaultdict(list)
        self._asked: collections.Counter[Any] = collections.Counter()

    def rewind(self) -> None:
        self._asked.clear()

    def install(self, primitive: Primitive, values: list[Any], params: Params) -> tuple[Any, Any, Any]:
        """An equivalent primitive, operands and parameters, whose callbacks go through the transcript."""
        if not bodies.reads_the_outside(params):
            return primitive, values, params
        call = callback_transform(functools.partial(primitive.bind, **params), self._redirect)
        return bodies.as_call(call, values)

    def _redirect(self, primitive: Primitive, values: list[Any], params: Params) -> Any:
        if primitive.name == "io_callback" and params["result_avals"]:
            params = dict(params, callback=functools.partial(self._answer, params["callback"]))
        return primitive.bind(*values, **params)

    def _answer(self, callback: Callable[..., Any], *operands: Any) -> Any:
        question = (id(callback), *(np.asarray(operand).tobytes() for operand in operands))
        answers, turn = self._answers[question], self._asked[question]
        self._asked[question] += 1
        if turn == len(answers):
            answers.append(jax.tree.map(np.array, callback(*operands)))
        return answers[turn]
