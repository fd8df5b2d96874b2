import contextlib
import io
import os
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

import pandas as pd

SMALL = """
reps = 60
metrics = ["sq_error"]
problem = { kind = "gaussian", d = 2 }

[sweep]
n = [20, 40]

[methods.mle]
ridge = 0.1
"""


class Ended(NamedTuple):
    code: int
    out: str
    err: str


def cli(*args):
    """The command line in this process, which spares an import and shares compilations."""
    from rlhf_jax.cli import main

    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch("sys.argv", ["rlhf-jax", *map(str, args)]),
        mock.patch("rlhf_jax.cli.sweeps.use_compilation_cache"),
        mock.patch("rlhf_jax.cli.real_data.use_compilation_cache"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as exit:
            return Ended(exit.code, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")


def start(*args, **environment):
    command = [sys.executable, "-m", "rlhf_jax", *map(str, args)]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process, code=0):
    output = process.communicate(timeout=240)[0]
    assert process.returncode == code and "Traceback" not in output, output
    return output


def stored_rows(folder):
    """As a user would read them, so that a repeated row would show."""
    return pd.read_parquet(folder / "trials").sort_values(["n", "method", "rep"], ignore_index=True)


def assert_same_rows(found, expected):
    pd.testing.assert_frame_equal(found, expected, rtol=1e-3, atol=1e-6)
