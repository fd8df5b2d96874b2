"""The `available` column of a long table: a row with 0 is an item that was not offered in its set."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from rlhf_jax.real_data.readers.roles import Table


def read_availability(table: Table) -> Bool[np.ndarray, " rows"]:
    """Without the column, every row is available."""
    name = table.column("available")
    if name is None:
        return np.ones(len(table.sheet.frame), bool)
    available = table.sheet.flags(name, required=True)
    table.sheet.forbid(~available & ~available.any(), f"{name} marks every item as unavailable")
    return available


def check_unavailable_are_unranked(
    table: Table, set_of: Int[np.ndarray, " rows"], rank: Float[np.ndarray, " rows"], available: np.ndarray
) -> None:
    """An item that shares last place below a ranked one counts as unranked, as in ranks 1, 2, 2."""
    if available.all():
        return
    ranks = pd.Series(rank)
    is_last = ranks == ranks.groupby(set_of).transform("max")
    is_first = ranks == ranks.groupby(set_of).transform("min")
    shares_last_place = (is_last & ~is_first & (is_last.groupby(set_of).transform("sum") > 1)).to_numpy()
    name, outcome = table.column("available"), table.column(table.layout.roles[-1])
    table.sheet.forbid(
        ~available & np.isfinite(rank) & ~shares_last_place,
        f"{name} marks the item as unavailable, but it is chosen or ranked in {outcome}. Correct one of the two "
        f"cells, or if {name} is a feature, name it in --features",
    )


def describe_unavailable(table: Table, available: Bool[np.ndarray, " rows"]) -> list[str]:
    """A note on the rows that were left out, if there are any."""
    if available.all():
        return []
    return [f"Left out {np.sum(~available):,} row(s) that {table.column('available')} marks as unavailable."]
