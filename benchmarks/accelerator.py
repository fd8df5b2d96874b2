"""The targets on a GPU, beside hand-written CUDA and PyTorch. It needs `nvcc` and `torch`."""

import functools
import json
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import torch

from benchmarks.baselines import scipy_loop, torch_lbfgs
from benchmarks.fits import our_fit
from benchmarks.report import duration
from benchmarks.sweeps import SWEEPS
from benchmarks.timing import CONFIGS, CommandLine, agreement, seconds
from rlhf_jax.sweep.config.loading import shipped_configs

HEADER = ("Workload", "rlhf_jax", "Peer", "Target")
DEVICE = "cuda"
WIDE_FITS = [(20_000, 384), (500_000, 1024)]
REWARD_ERROR = 1e-3  # that both sides of a wide fit must reach; a float32 loss stops L-BFGS not far below


def cuda_sweep(folder, reps, sizes, K, d):
    """The peer's seconds, and its mean errors."""
    source, program = Path(__file__).parent / "baselines" / "cuda_sweep.cu", folder / "cuda_sweep"
    options = "-O3", "--use_fast_math", "-arch=native", f"-DITEMS={K}", f"-DDIM={d}"
    subprocess.run(["nvcc", *options, source, "-o", program], check=True)
    taken, *errors = map(float, subprocess.check_output([program, *map(str, (reps, *sizes))]).split())
    return taken, np.array(errors)


def sweep_rows(name, reps):
    (config, *shape), command = SWEEPS[name], CommandLine()

    def run(reps, store="trials", device=DEVICE):
        settings = (f"--set={key}={value}" for key, value in {"reps": reps, "store": store, "device": device}.items())
        return command.run(CONFIGS / config, *settings).seconds

    cold, warm = run(reps), run(reps)
    summary, ours = pd.read_csv(command.out / "summary.csv"), command.out
    passes = ", ".join(json.loads((ours / "manifest.json").read_text())["data_passes"])
    run(100, device="cpu")
    first_rows = pd.read_parquet(ours / "trials", filters=[("rep", "<", 100)])
    both = first_rows.merge(pd.read_parquet(command.out / "trials"), on=["n", "method", "rep"])
    agreement(np.median(np.abs(both["sq_error_x"] / both["sq_error_y"] - 1)), 0, 1e-3)

    theirs, errors = cuda_sweep(command.folder, reps, *shape)
    # The peer draws other numbers. At the smallest n it also counts the rare sample that has no estimate.
    larger = summary["n"] > summary["n"].min()
    agreement(((errors - summary["mean"]) / summary["se"] / np.sqrt(2))[larger], 0, 4.5)
    each = (run(11 * reps) - warm) / (10 * reps)
    peer = f"CUDA: {duration(theirs / reps)}, {each * reps / theirs:.1f}x as fast"
    yield f"{name}, per further replication, stored ({passes})", duration(each), peer, "1 \N{MICRO SIGN}s"
    yield f"{name}, {reps:,} replications: empty cache; warm", f"{cold:.1f} s; {warm:.1f} s", "", "20 s; 7 s"
    yield f'{name}, {100 * reps:,} with `store = "summary"`', duration(run(100 * reps, "summary")), "", "120 s"


def wide_fit_row(n, d):
    features = scipy_loop.draw(np.random.default_rng(0), n, 2, d)[1]
    optimum = scipy_loop.fit(features, ftol=1e-15, gtol=1e-9)
    in_jax, in_torch = jnp.asarray(features), torch.tensor(features, dtype=torch.float32, device=DEVICE)

    def reward_error(theta):
        return np.linalg.norm(theta - optimum) * np.sqrt(2)  # its root mean square, since differences are N(0, 2 I)

    ours, compiling = seconds(lambda: our_fit(in_jax))
    agreement(reward_error(np.asarray(our_fit(in_jax))), 0, REWARD_ERROR)
    # The peer is told the fewest iterations that reach that accuracy, which no user would know.
    enough = next(count for count in range(1, 100) if reward_error(torch_lbfgs.fit(in_torch, count)) <= REWARD_ERROR)
    theirs = seconds(functools.partial(torch_lbfgs.fit, in_torch, enough))[0]
    peer = f"PyTorch: {duration(theirs)}, which we beat {theirs / ours:.1f}x"
    return f"One fit, ({n}, 2, {d}); compiling", f"{duration(ours)}; {compiling:.1f} s", peer, "2x; 5 s"


def rows(scale):
    card = jax.devices(DEVICE)[0].device_kind
    yield "The card", card, "", ""
    for name in SWEEPS:
        yield from sweep_rows(name, int(1e6 * scale))
    starts = {
        name: CommandLine().run(name, f"--set=device={DEVICE}", "--dry-run").seconds for name in shipped_configs()
    }
    slowest = max(starts, key=starts.get)
    yield f"The slowest shipped config to start, `{slowest}`", duration(starts[slowest]), "", "30 s"

    rng, batched = np.random.default_rng(0), jax.jit(jax.vmap(our_fit))
    batch = jnp.asarray(np.stack([scipy_loop.draw(rng, 500, 2, 8)[1] for _ in range(16384)]))
    steady, compiling = seconds(lambda: batched(batch))
    agreement(batched(batch)[0], scipy_loop.fit(np.asarray(batch[0], float)), 2e-3)
    yield "Small fits under jit(vmap), each; compiling", f"{duration(steady / len(batch))}; {compiling:.1f} s", "", ""
    yield from (wide_fit_row(*shape) for shape in WIDE_FITS)
