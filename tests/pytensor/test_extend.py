"""Users' own Ops and random variables, with and without a conversion."""

import jax
import jax.numpy as jnp
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.scalar import Exp, upgrade_to_float
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.basic import NormalRV
from pytensor.tensor.random.op import RandomVariable

from sumout.pytensor import jaxify, register_op, register_random
from tests.pytensor.support import assert_agrees, compiled, explained, normal, scan

x, a, n = pt.dvector("x"), pt.dmatrix("a"), pt.lscalar("n")


class Root(Op):
    __props__ = ()
    gufunc_signature = "(n)->(n)"

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        if (inputs[0] < 0).any():
            raise FloatingPointError("negative")
        outputs[0][0] = np.sqrt(inputs[0])

    def pullback(self, inputs, outputs, seeds):
        return [seeds[0] / (2 * outputs[0])]


class RootWithShape(Root):
    def infer_shape(self, node, shapes):
        return shapes


class Zipf(RandomVariable):
    name, signature, dtype = "zipf", "()->()", "int64"


def shared_rng():
    return pytensor.shared(np.random.default_rng(0))


@pytest.mark.parametrize("op", [Root(), RootWithShape()], ids=str)
def test_op_with_only_perform(op):
    calls = [abs(normal(2, 3))], [-abs(normal(2, 3))], [abs(normal(2, 3))]
    outputs = [op(a[0] * 2) + 1, Blockwise(op)(a), scan(lambda row, h: op(row + h), [a], [a[0]])]
    assert_agrees([a], outputs, *calls, in_jax=False)
    assert_agrees([a], scan(lambda row, h: op(row + h), [a], [a[0]]), *calls, in_jax=False)
    gradients = jax.jit(jax.vmap(jax.grad(jaxify([x], op(x).sum()))))(np.array([[4.0], [16.0]]))
    np.testing.assert_allclose(gradients, [[0.25], [0.125]])


def test_registered_op():
    class Head(Op):
        def make_node(self, x, n):
            return Apply(self, [x, n], [x.type()])

        def perform(self, node, inputs, outputs):
            raise NotImplementedError

    register_op(Head, static=[1])(lambda op, x, n: x[: int(n)])
    function = compiled([x, n], Head()(x, n + 1))
    assert function([1.0, 2.0, 3.0], 1).tolist() == [1, 2]
    assert (explained(function).static_inputs, explained(function).host_ops) == ([n], [])
    register_op(Head)(lambda op, x, n: x.sum())
    with pytest.raises(TypeError, match="declares the shape"):
        compiled([x, n], Head()(x, n))([1.0], 1)


def test_registered_scalar_op():
    class Cube(Exp):
        nfunc_spec = None

        def impl(self, x):
            return x**3

    register_op(Cube)(lambda op, x: x**3)
    cube = (
        Cube() if Cube.__init__ is object.__init__ else Cube(upgrade_to_float)
    )  # PyTensor 3.3 takes a rule.
    assert_agrees([x], Elemwise(cube)(x), [normal(3)])


def test_conversion_registered_with_pytensor_is_used():
    from pytensor.link.jax.dispatch import jax_funcify

    class Converted(Root):
        pass

    jax_funcify.register(Converted)(lambda op, **options: jnp.sqrt)
    assert_agrees([x], Converted()(x), [[4.0]])


def test_variable_with_only_rng_fn_runs_on_the_host_even_in_a_loop():
    def step(rng):
        return Zipf()(2.0, rng=rng, return_next_rng=True)[::-1]

    rng = shared_rng()
    draws, following = scan(step, outputs_info=[None, rng], n_steps=400)
    function = compiled([], draws, updates={rng: following})
    first = function()
    assert abs((first == 1).mean() - 6 / np.pi**2) < 0.1 and (first != function()).any()
    assert [op.name for op in explained(function).host_ops] == ["zipf"]


def test_subclass_does_not_get_its_parents_sampler():
    class Constant(NormalRV):
        def rng_fn(self, rng, loc, scale, size):
            return loc

    class Renamed(NormalRV):
        name = "uniform"

    outputs = [op(5.0, 6.0, rng=shared_rng(), return_next_rng=True)[1] for op in (Constant(), Renamed())]
    function = compiled([], outputs)
    constant, uniform = function()
    assert constant == 5 and 5 < uniform < 6 and len(explained(function).host_ops) == 2


def test_registered_random_variable():
    class Sign(RandomVariable):
        name, signature, dtype = "sign", "()->()", "floatX"

    register_random(Sign)(lambda op, key, size, scale: scale * jax.random.rademacher(key, size))
    function = compiled([n], Sign()(2.0, size=(n,), rng=shared_rng(), return_next_rng=True)[1])
    assert set(function(50)) == {-2, 2} and not explained(function).host_ops


def test_registration_needs_the_right_class():
    for register, cls in [(register_op, Root()), (register_op, Zipf), (register_random, Root)]:
        with pytest.raises(TypeError, match="register_"):
            register(cls)


def test_op_that_refuses_constant_folding_runs_on_every_call():
    calls = []

    class Count(Op):
        itypes = otypes = (pt.lscalar,)

        def perform(self, node, inputs, outputs):
            calls.append(inputs[0])
            outputs[0][0] = np.array(len(calls))

        def do_constant_folding(self, fgraph, node):
            return False

    start = pt.dvector("start")
    out = scan(lambda h: h + Count()(h.shape[0]), outputs_info=[start], n_steps=2)
    function = compiled([start], out[-1])
    assert function([0.0]) < function([0.0])
