"""Sharded programs. The number of devices is fixed when JAX starts, so they run in their own process."""

import os
import subprocess
import sys

PROGRAM = """
import jax, jax.numpy as jnp, numpy as np, pytest, sumout
from jax.sharding import AxisType, PartitionSpec as P

x = jnp.array([0.3, 0.7, 1.1, 2.0])
mesh = jax.make_mesh((4,), ("i",), axis_types=(AxisType.Auto,))
total = jax.jit(jax.shard_map(lambda x: jax.lax.psum(jnp.log(1.5 - x), "i"), mesh=mesh, in_specs=P("i"),
                              out_specs=P()))
assert sumout.rewrite(total, {"log": lambda x, **_: jnp.ones(x.shape)})(x) == 4
assert sumout.find_nan(total)(x).operands == (-0.5,)
with pytest.raises(sumout.FoundValue, match="`log`"):
    sumout.find_by_value(total, np.nan)(x)

with jax.set_mesh(jax.make_mesh((4,), ("i",), axis_types=(AxisType.Explicit,))):
    fun = jax.jit(lambda x: jax.lax.scan(lambda c, _: (c + jnp.log(1.5 - x), None), x, length=2)[0].sum())
    assert sumout.find_nan(fun)(jax.device_put(x, P("i"))).element == (3,)
"""


def test_four_devices():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    run = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=os.environ | flags, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
