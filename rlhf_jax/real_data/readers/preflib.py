"""PrefLib's ordinal formats."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from rlhf_jax.base.errors import InputError
from rlhf_jax.base.suggest import listing
from rlhf_jax.real_data.comparisons import Comparisons, Reading
from rlhf_jax.real_data.readers.formats import format_suffix
from rlhf_jax.real_data.readers.options import ReadOptions
from rlhf_jax.real_data.readers.sheet import clean_text
from rlhf_jax.real_data.readers.text_files import read_text

_ORDINAL_SUFFIXES = (".soc", ".soi", ".toc", ".toi")
_UNSUPPORTED_TYPES = {
    ".cat": "categorical preferences",
    ".wmd": "weighted matching data",
    ".tog": "a tournament graph",
    ".mjg": "a majority graph",
    ".wmg": "a weighted majority graph",
    ".pwg": "a pairwise graph",
}
SUFFIXES = (*_ORDINAL_SUFFIXES, *_UNSUPPORTED_TYPES)

_GROUP = r"\d+|\{(?:\d+(?:,\d+)*)?\}"
_VOTE = re.compile(rf"(\d+):((?:{_GROUP})(?:,(?:{_GROUP}))*)")
_NAME = re.compile(r"#\s*ALTERNATIVE NAME (\d+):(.*)", re.IGNORECASE)
_TOTAL = re.compile(r"#\s*NUMBER (ALTERNATIVES|VOTERS|UNIQUE ORDERS):\s*(\d+)", re.IGNORECASE)
_DATA_TYPE = re.compile(r"#\s*DATA TYPE:\s*(\w+)", re.IGNORECASE)


def _check_type_supported(path: Path, suffix: str) -> None:
    if suffix in _UNSUPPORTED_TYPES:
        raise InputError(
            f"{path}: the PrefLib type {suffix} ({_UNSUPPORTED_TYPES[suffix]}) is unsupported. "
            f"The supported types are {listing(_ORDINAL_SUFFIXES)}."
        )


def _ranked_alternatives(line: str, names: dict[int, str], place: str) -> tuple[int, list[tuple[int, int]]]:
    """How many cast this vote, and its (alternative, rank) pairs."""
    vote = _VOTE.fullmatch(re.sub(r"\s*([:,{}])\s*", r"\1", line))
    if vote is None:
        raise InputError(f"{place}: expected a vote such as '3: 1,{{2,4}},5'.")
    groups = re.findall(_GROUP, vote[2])
    ranked = [(int(one), rank) for rank, group in enumerate(groups) for one in re.findall(r"\d+", group)]
    listed = [alternative for alternative, _ in ranked]
    if len(set(listed)) < len(listed):
        raise InputError(f"{place}: an alternative is listed twice.")
    if names and (strangers := sorted(set(listed) - names.keys())):
        raise InputError(f"{place}: the header has no alternative {listing(strangers)}.")
    return int(vote[1]), ranked


def _settle_unlisted(ballots: Comparisons, unlisted: str | None) -> Comparisons:
    """The format does not say whether a voter passed over the unlisted alternatives, or never saw them."""
    partial, single = (ballots.votes[ballots.sizes < size].sum() for size in (len(ballots.item_names), 2))
    if unlisted is None and partial:
        unlisted = "lost" if single else "absent"
        taken = (
            f"{single:,.0f} list only one, which says nothing unless the others lost, so the unlisted were read as "
            "having lost. If they were not offered, pass --unlisted absent."
            if single
            else "The unlisted were read as not offered. If they lost to the listed ones, pass --unlisted lost."
        )
        ballots.reading.notes.append(f"{partial:,.0f} voter(s) list only some of the alternatives. {taken}")
    return ballots.with_unlisted_losing() if unlisted == "lost" else ballots


def read_preflib(path: Path, options: ReadOptions) -> Comparisons:
    _check_type_supported(path, format_suffix(path))
    if options.features or options.cluster not in (None, "set"):
        raise InputError(f"{path} is a PrefLib file, which has no columns for features or clusters.")
    names: dict[int, str] = {}
    voters: dict[int, int] = {}  # by row
    declared, entries = {}, []
    for number, line in enumerate(map(clean_text, read_text(path).split("\n")), start=1):
        if named := _NAME.fullmatch(line):
            names[int(named[1])] = named[2].strip()
        elif total := _TOTAL.fullmatch(line):
            declared[total[1].lower()] = int(total[2])
        elif data_type := _DATA_TYPE.fullmatch(line):
            _check_type_supported(path, f".{data_type[1].lower()}")
        elif line and not line.startswith("#"):
            voters[number], ranked = _ranked_alternatives(line, names, f"{path}, row {number}")
            entries += [(len(voters) - 1, *pair) for pair in ranked]
    if not entries:
        raise InputError(f"{path} holds no votes.")
    found = {"voters": sum(voters.values()), "unique orders": len(voters), "alternatives": len(names)}
    for what, count in declared.items():
        if found[what] and found[what] != count:
            raise InputError(
                f"{path}: the header promises {count:,} {what}, but the file has {found[what]:,}. It may be cut "
                "short. If you have edited it, correct or delete that line."
            )
    shared = pd.Series(names, dtype=object).duplicated(keep=False)
    labels = {key: f"{name} ({key})" if shared[key] or not name else name for key, name in names.items()}
    set_of, alternatives, rank = zip(*entries, strict=True)  # not as one array: an id may exceed int64
    item, item_names = pd.factorize(pd.Series([labels.get(key, str(key)) for key in alternatives]), sort=True)
    ballots = Comparisons(
        np.array(set_of),
        item,
        np.array(rank, float),
        features=np.zeros((len(item), 0)),
        feature_names=[],
        item_names=list(item_names),
        set_names=np.array(list(voters)),
        weight=np.array(list(voters.values()), float),
        reading=Reading("PrefLib ballots", sets_are_rows=True),
        cluster=np.arange(len(voters)) if options.cluster else None,
    )
    return _settle_unlisted(ballots, options.unlisted)
