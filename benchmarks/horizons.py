"""The max-entropy fit as the horizon grows."""

import numpy as np

from benchmarks.planning import grid_irl
from benchmarks.report import duration
from benchmarks.timing import agreement, seconds

HEADER = ("Horizon", "One fit", "Newton steps", "Per step and unit of horizon")


def rows(scale):
    for horizon in (32, 128, 512, 2048):
        fit_all = grid_irl(horizon, batch=4)[0]
        agreement(fit_all().status, 0, 0)
        each, steps = seconds(fit_all)[0] / 4, float(np.mean(fit_all().steps))
        yield horizon, duration(each), f"{steps:.1f}", duration(each / steps / horizon)
