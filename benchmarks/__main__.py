"""Time rlhf_jax beside its peers, check that the answers agree, and print the ratios. It needs Linux."""

import argparse
import importlib
import os

from benchmarks import report

PEERS = ("sweeps", "fits", "planning", "anytime", "duels", "battles")
ON_EVERY_CORE = ("scaling", "host", "offline", "coverage", "accelerator")
TABLES = ("portable", "floor", "shapes", "replications", "horizons", "rounds", *ON_EVERY_CORE)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PEERS + TABLES)} (default: the first six)")
    parser.add_argument("--write", action="store_true", help="put the tables and the chart in docs/")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the replications of long runs")
    arguments = parser.parse_args()
    parts, cores = arguments.parts or PEERS, os.sched_getaffinity(0)
    if unknown := set(parts) - {*PEERS, *TABLES}:
        parser.error(f"unknown part {unknown.pop()}")
    if set(ON_EVERY_CORE) & set(parts):
        if len(parts) > 1:
            parser.error(f"{', '.join(ON_EVERY_CORE)} use every core, so each runs by itself")
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    else:
        # One core for every contender, decided before any library counts them.
        os.sched_setaffinity(0, {min(cores)})
        os.environ["JAX_PLATFORMS"] = "cpu"

    sections, comparisons = {}, []
    for part in parts:
        module = importlib.import_module(f"benchmarks.{part}")
        if part in PEERS:
            comparisons += (found := list(module.compare(arguments.scale)))
            print(report.markdown(report.PEER_HEADER, map(report.peer_row, found)), end="\n\n", flush=True)
        else:
            sections[part] = report.markdown(module.HEADER, module.rows(arguments.scale))
            print(sections[part], end="\n\n", flush=True)
    print(report.machine())
    if arguments.write:
        if set(PEERS) <= set(parts):
            sections["peers"] = report.markdown(report.PEER_HEADER, map(report.peer_row, comparisons))
            report.write_chart(comparisons)
        for name, table in sections.items():
            report.write_section(name, f"{table}\n\n{report.machine()}.")


main()
