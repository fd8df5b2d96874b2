"""How time and memory grow, and what a cold start costs. These use two cores where they say so."""

from benchmarks.battles import simulated_battles
from benchmarks.timing import CONFIGS, CommandLine


def rows(scale):
    for name, target in (("mle_failure", "30 s, 10 s"), ("kwise_efficiency", "10 s, 5 s")):
        command = CommandLine()
        cold, warm = (command.run(name, cores=2).seconds for _ in range(2))
        yield f"`{name}`, two cores: empty cache, then warm", f"{cold:.1f} s, {warm:.1f} s", target

    command, config = CommandLine(), CONFIGS / "pairwise.toml"
    tenth, many = (f"reps={int(reps * scale)}" for reps in (1e5, 1e6))
    for reps, cores in ((tenth, 2), (many, 1), (many, 2)):
        command.run(config, "--set", reps, "--dry-run", cores=cores)
    small, large, alone = (
        command.run(config, "--set", reps, cores=cores) for reps, cores in ((tenth, 2), (many, 2), (many, 1))
    )
    memory = f"{small.megabytes:.0f} MB, {large.megabytes:.0f} MB: {large.megabytes / small.megabytes:.2f}x"
    yield f"Pairwise sweep, peak memory at {tenth} and {many}", memory, "at most 1.3x"
    yield "The same two runs, time", f"{small.seconds:.1f} s, {large.seconds:.1f} s", "at most 12x"
    yield (
        f"Pairwise sweep at {many}, one core against two",
        f"{alone.seconds:.0f} s, {large.seconds:.0f} s: {alone.seconds / large.seconds:.2f}x",
        "at least 1.7x",
    )

    simulated_battles(1_000_000, 500).to_csv(command.folder / "battles.csv", index=False)
    usage = command("fit", command.folder / "battles.csv", cores=2)
    yield (
        "`rlhf-jax fit` on a million battles among 500 items, cold, with 5 folds",
        f"{usage.seconds:.1f} s, {usage.megabytes:.0f} MB",
        "2 GB",
    )


HEADER = ("Measurement", "Result", "Target")
