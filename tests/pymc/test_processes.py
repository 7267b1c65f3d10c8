"""What needs a process of its own: several devices, and Ctrl-C."""

import os
import subprocess
import sys

SCRIPT = """
import os, signal, threading
import jax
jax.config.update("jax_num_cpu_devices", 2)
import cloudpickle, numpy as np, pymc as pm, sumout.pymc
from sumout.pymc._sampling import gradients, nuts

with pm.Model() as model:
    pm.Normal("y", pm.Normal("shift") * pm.Bernoulli("z", 0.4, shape=3), observed=[0.2, 2.5, 3.1])
options = dict(model=model, tune=50, chains=2, cores=2, random_seed=0, progressbar=True)

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.

def interrupt_after(steps):
    sent = threading.Event()
    def update(self, chains):
        if min(chain.finished_draws for chain in chains) > steps and not sent.is_set():
            sent.set()
            os.kill(os.getpid(), signal.SIGINT)
    nuts.NutpieProgressBarManager.update = update

interrupt_after(200)
posterior = sumout.pymc.sample(10**6, **options).posterior
assert 100 < posterior.sizes["draw"] < 10**6 and np.isfinite(posterior["shift"]).all()
assert posterior["z"].shape == (2, posterior.sizes["draw"], 3)
print("kept the draws")

# Through Python, as on GPUs, each chain has a device.
devices, call = set(), gradients.Callback.__call__
def noted(self, position):
    devices.add(jax.config.jax_default_device)
    return call(self, position)

gradients._library, gradients.Callback.__call__ = lambda: None, noted
interrupt_after(20)
try:
    sumout.pymc.sample(10, **options | {"tune": 10**6})
except KeyboardInterrupt as error:
    print(error)
assert devices >= set(jax.devices())
options["quiet"] = True

mesh = jax.make_mesh((2,), ("rows",))
spread, whole = (sumout.pymc.marginalize(model, mesh=own) for own in (mesh, None))
plan = spread.potentials[0].owner.op.evaluators.current().summation.marginal.explain([0.5])
assert plan.work_per_device < plan.work
found = [
    own.compile_fn([own.logp(), own.dlogp()], mode="FAST_COMPILE")({"shift": 0.5})
    for own in (whole, spread, cloudpickle.loads(cloudpickle.dumps(spread)))
]
np.testing.assert_allclose([np.hstack(own) for own in found[1:]], [np.hstack(found[0])] * 2)
assert sumout.pymc.sample(100, mesh=mesh, **options).posterior["z"].shape == (2, 100, 3)
print("spread over a mesh")
"""


def test_devices_and_interrupts():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTENSOR_FLAGS": "cxx="}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, env=environment, timeout=300
    )
    for message in "kept the draws", "before every chain had a draw", "spread over a mesh":
        assert message in done.stdout, done.stderr
