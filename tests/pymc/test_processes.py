"""What needs a process of its own: several devices, and Ctrl-C."""

import os
import subprocess
import sys

SCRIPT = """
import os, signal, threading
import jax
jax.config.update("jax_num_cpu_devices", 2)
import numpy as np, pymc as pm, sumout.pymc
from sumout.pymc._nuts import Target

with pm.Model() as model:
    pm.Normal("y", pm.Normal("shift") * pm.Bernoulli("z", 0.4, shape=3), observed=[0.2, 2.5, 3.1])
options = dict(model=model, tune=50, chains=2, cores=2, random_seed=0, quiet=True)

calls, call = {}, Target.__call__
def counted(self, flat):
    device = jax.config.jax_default_device
    calls[device] = calls.get(device, 0) + 1
    if len(calls) == 3 and min(calls[own] for own in jax.devices()) > 2000 and not sent.is_set():
        sent.set()
        os.kill(os.getpid(), signal.SIGINT)
    return call(self, flat)

sent, Target.__call__ = threading.Event(), counted
posterior = sumout.pymc.sample(10**5, **options).posterior
assert 100 < posterior.sizes["draw"] < 10**5 and np.isfinite(posterior["shift"]).all()
assert posterior["z"].shape == (2, posterior.sizes["draw"], 3)
print("kept the draws of both devices")
"""


def test_chains_use_separate_devices_and_an_interrupt_keeps_their_draws():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTENSOR_FLAGS": "cxx="}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, env=environment, timeout=300
    )
    assert "kept the draws" in done.stdout, done.stderr
