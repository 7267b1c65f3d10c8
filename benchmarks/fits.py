"""Whole fits: `sumout.pymc.sample` and JAGS on models as written, and Stan on the same summed by hand.

Each runs four chains of 1,000 draws after 1,000 of tuning, two at a time. The first run installs CmdStan and
JAGS from conda-forge with micromamba, in `SUMOUT_PEERS` or else under `~/.cache`.

"Whole" is the wall time from the model's text to its draws, imports aside. For sumout that includes analysis,
compilation and drawing the discrete variables; for Stan, compiling the model. "Sampling" is the chains alone.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from fit_models import MODELS
from timing import afresh, print_table

PEERS = Path(os.environ.get("SUMOUT_PEERS", Path.home() / ".cache" / "sumout-peers"))
CHAINS, CORES = 4, 2


def run(*command, **options):
    subprocess.run([str(x) for x in command], check=True, stdout=subprocess.DEVNULL, **options)


def installed(package):
    if not (prefix := PEERS / package).exists():
        run("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", package)
    return prefix


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def for_each_chain(function):
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(function, range(1, CHAINS + 1)))


def summary(whole, sampling, draws):
    """`draws` gives an array over chains and draws for each scalar, by a name such as `move.1.2`."""
    from arviz_stats.base import array_stats

    least = min(float(array_stats.ess(x, chain_axis=0, draw_axis=1)) for x in draws.values())
    return whole, sampling, least, {name: (x.mean(), x.std()) for name, x in draws.items()}


def fit_here(name, draws, scale):
    import pymc as pm

    import sumout.pymc

    data, start = MODELS[name].simulate(scale), time.perf_counter()
    with pm.Model():
        MODELS[name].pymc(data)
        options = {"chains": CHAINS, "cores": CORES, "random_seed": 0, "progressbar": False}
        posterior = sumout.pymc.sample(draws, tune=draws, **options).posterior
    whole = time.perf_counter() - start
    scalars = {
        ".".join([own, *(str(i + 1) for i in index)]): posterior[own].values[(..., *index)]
        for own in MODELS[name].parameters
        for index in np.ndindex(posterior[own].shape[2:])
    }
    return summary(whole, posterior.attrs["sampling_time"], scalars)


def with_sumout(name, draws, scale, folder):
    return afresh(name, str(draws), str(scale))


def with_stan(name, draws, scale, folder):
    model, prefix = MODELS[name], installed("cmdstan")

    def build(program, text):
        program.with_suffix(".stan").write_text(text)
        run("micromamba", "run", "-p", prefix, "make", "-C", prefix / "bin" / "cmdstan", program)

    if not (prefix / "first").exists():  # CmdStan builds parts of itself with its first model.
        build(prefix / "first", "parameters { real x; } model { x ~ std_normal(); }")
    compiling = seconds(build, folder / name, model.stan)
    data = model.simulate(scale)
    for file, values in {"data": data, "start": model.start}.items():
        (folder / f"{file}.json").write_text(
            json.dumps({k: np.asarray(v).tolist() for k, v in values.items()})
        )

    def chain(i):
        options = f"num_samples={draws} num_warmup={draws} id={i} random seed=1 init=start.json"
        run(
            folder / name,
            "sample",
            *f"{options} data file=data.json output file={i}.csv".split(),
            cwd=folder,
            stderr=subprocess.DEVNULL,
        )

    sampling, scalars = seconds(for_each_chain, chain), {}
    for i in range(1, CHAINS + 1):
        header, *rows = (x for x in (folder / f"{i}.csv").read_text().splitlines() if not x.startswith("#"))
        for column, values in zip(header.split(","), np.loadtxt(rows, delimiter=",").T, strict=True):
            if column.split(".")[0] in model.parameters:
                scalars.setdefault(column, []).append(values)
    return summary(compiling + sampling, sampling, {own: np.array(x) for own, x in scalars.items()})


def as_r_dump(values):
    lines = []
    for name, x in ((name, np.asarray(x)) for name, x in values.items()):
        text = f"c({', '.join(map(str, x.ravel(order='F')))})"
        lines.append(f"{name} <- structure({text}, .Dim = c{x.shape})" if x.ndim > 1 else f"{name} <- {text}")
    return "\n".join(lines) + "\n"


def with_jags(name, draws, scale, folder):
    model, prefix = MODELS[name], installed("jags")
    data = model.simulate(scale)
    (folder / "model.bug").write_text(model.jags)
    (folder / "data.R").write_text(as_r_dump(data))

    def chain(i, steps=()):
        generator = f'".RNG.name" <- "base::Mersenne-Twister"\n".RNG.seed" <- {i}\n'
        (folder / f"start{i}.R").write_text(as_r_dump(model.start | model.states(data)) + generator)
        script = [
            "model in model.bug",
            "data in data.R",
            "compile",
            f"parameters in start{i}.R",
            "initialize",
        ]
        (folder / f"{i}.cmd").write_text("\n".join([*script, *(x.format(i=i) for x in steps), "exit\n"]))
        run(prefix / "bin" / "jags", f"{i}.cmd", cwd=folder)

    monitors = [f"monitor {own}" for own in model.parameters]
    steps = [f"update {draws}", *monitors, f"update {draws}", "coda *, stem(out{i})"]
    compiling, whole = seconds(for_each_chain, chain), seconds(for_each_chain, lambda i: chain(i, steps))
    values = np.array([np.loadtxt(folder / f"out{i}chain1.txt")[:, 1] for i in range(1, CHAINS + 1)])
    scalars = {
        own.translate(str.maketrans("[,", "..", "]")): values[:, int(first) - 1 : int(last)]
        for own, first, last in map(str.split, (folder / "out1index.txt").read_text().splitlines())
    }
    return summary(whole, whole - compiling, scalars)


PROGRAMS = {"sumout": with_sumout, "stan": with_stan, "jags": with_jags}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--programs", nargs="+", choices=list(PROGRAMS), default=list(PROGRAMS))
    parser.add_argument("--draws", type=int, default=1000, help="for each chain, and as many of tuning")
    parser.add_argument("--scale", type=float, default=1, help="a factor for the size of the data")
    arguments, rows = parser.parse_args(), {}
    for name in arguments.models:
        first = None
        for program in arguments.programs:
            with tempfile.TemporaryDirectory() as folder:
                fit = PROGRAMS[program](name, arguments.draws, arguments.scale, Path(folder))
            whole, sampling, size, moments = fit
            first = first or moments
            # The largest difference of a mean from the first program's, in posterior standard deviations.
            apart = max(abs(moments[own][0] - mean) / deviation for own, (mean, deviation) in first.items())
            row = [size, whole, sampling, size / whole, size / sampling, None if moments is first else apart]
            rows[f"{MODELS[name].title}, {program}"] = row
    columns = ["Least bulk ESS", "Whole, s", "Sampling, s", "ESS / s, whole", "ESS / s, sampling"]
    print_table("Fit", [*columns, "Means apart, sd"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(fit_here(sys.argv[2], int(sys.argv[3]), float(sys.argv[4]))))
    else:
        main()
