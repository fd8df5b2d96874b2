"""The commands for users' own data."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rlhf_jax.base.errors import InputError
from rlhf_jax.base.settings import Range
from rlhf_jax.base.suggest import listing
from rlhf_jax.cli.cache import use_compilation_cache
from rlhf_jax.cli.options import assignments
from rlhf_jax.cli.printing import say, show_table

if TYPE_CHECKING:
    import pandas as pd

FeaturesOption = Annotated[
    str | None,
    typer.Option(
        metavar="A,B",
        help="Feature columns, or none. Text is categorical. Default: the numeric ones that vary in a set.",
    ),
]
ColumnsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="ROLE=NAME",
        help="Your name for set, item, rank, choice, score, weight, available, model_a, model_b, winner, winner_a, "
        "winner_b, tie, loser, chosen or rejected. set=A,B joins two columns.",
    ),
]
DecimalOption = Annotated[
    str | None, typer.Option(metavar="MARK", help="The decimal mark, where the file leaves it in doubt.")
]
SheetName = Annotated[str | None, typer.Option(help="The sheet of a workbook, if several hold such a table.")]
RankZero = Annotated[str | None, typer.Option(help="What rank 0 means: best, or an item that was absent or lost.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace output files that exist.")]
OutOption = Annotated[
    Path | None, typer.Option(help="Write the table to this .csv, .tsv, .json, .jsonl or .parquet file.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def _names(text: str | None) -> list[str] | None:
    if text is None:
        return None
    return [] if text.strip().lower() == "none" else [name.strip() for name in text.split(",") if name.strip()]


def _check_outputs(outputs: list[Path | None], inputs: list[Path | None], force: bool) -> None:
    from rlhf_jax.output.writing import COMPRESSION_SUFFIXES, WORKBOOK_SUFFIXES

    taken = [path.resolve() for path in inputs if path]
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(f"{path} is already an input or an output of this command; choose another name.")
        if path.suffix.lower() in (*WORKBOOK_SUFFIXES, *COMPRESSION_SUFFIXES):
            raise InputError(f"{path}: this format is read but not written. A table can go to .csv, .json or .parquet.")
        if path.exists() and not force:
            raise InputError(f"{path} exists. Choose another name, or pass --force to replace it.")
        taken.append(path.resolve())


def _deliver(table: "pd.DataFrame", out: Path | None, as_json: bool, remark: str) -> None:
    from rlhf_jax.output.writing import write_table

    if out is not None:
        write_table(out, table)
    if as_json:
        print(table.to_json(orient="records", double_precision=15))
    elif out is None:
        show_table(table.columns, table.itertuples(index=False))
    say(remark + (f" Wrote {out}." if out else ""), aside=as_json)


def fit(
    file: Annotated[
        Path, typer.Argument(help="A table (CSV, JSON Lines, Parquet, a workbook), .npz arrays, or PrefLib votes.")
    ],
    features: FeaturesOption = None,
    item_effects: Annotated[
        bool | None, typer.Option(help="An effect per item. Default: on for battles, and when there are no features.")
    ] = None,
    reference_item: Annotated[
        str | None, typer.Option(help="Report effects relative to this item, not to their mean.")
    ] = None,
    likelihood: Annotated[str, typer.Option(help="plackett_luce or pairwise_split.")] = "plackett_luce",
    ties: Annotated[str, typer.Option(help="half: half a win each way. davidson: an outcome of its own.")] = "half",
    firth: Annotated[bool, typer.Option("--firth", help="A finite, less biased estimate, even if separated.")] = False,
    ridge: Annotated[float, typer.Option(help="Adds ridge/2 |theta|^2 to the summed loss.")] = 0.0,
    bound: Annotated[float | None, typer.Option(help="Keeps |theta| within this radius.")] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Cluster the standard errors, as by voter or by prompt.")
    ] = None,
    bootstrap: Annotated[int, typer.Option(metavar="N", help="Standard errors from N resamples.")] = 0,
    folds: Annotated[int, typer.Option(help="Cross-validation folds for the held-out scores; 0 for none.")] = 5,
    seed: Annotated[int, typer.Option(help="For the folds and the bootstrap.")] = 0,
    device: Annotated[str, typer.Option(help="auto, cpu, gpu, cuda or tpu. An absent one is an error.")] = "auto",
    columns: ColumnsOption = None,
    decimal: DecimalOption = None,
    sheet: SheetName = None,
    unlisted: Annotated[
        str | None, typer.Option(help="Whether the items that a vote does not list were absent, or lost.")
    ] = None,
    rank_zero: RankZero = None,
    level: Annotated[float, typer.Option(help="The confidence level of the intervals.")] = 0.95,
    as_json: JsonOption = False,
    out: OutOption = None,
    save: Annotated[Path | None, typer.Option(help="Write the model, for `select`.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML page with interval and calibration plots.")] = None,
    force: ForceOption = False,
) -> None:
    """Fit a reward to your own comparisons, with standard errors and held-out scores."""
    from rlhf_jax.output.writing import write_atomically, write_table
    from rlhf_jax.real_data.fitting import fit_table

    _check_outputs([out, save, report], [file], force)
    Range(0, 1, "()").check("--level", level)
    use_compilation_cache()
    model = fit_table(
        file,
        features=_names(features),
        item_effects=item_effects,
        reference_item=reference_item,
        likelihood=likelihood,
        ties=ties,
        firth=firth,
        ridge=ridge,
        bound=bound,
        cluster=cluster,
        bootstrap=bootstrap,
        folds=folds,
        seed=seed,
        device=device,
        columns=assignments("--column", columns),
        decimal=decimal,
        sheet=sheet,
        unlisted=unlisted,
        rank_zero=rank_zero,
    )
    table = model.table(level)
    if out is not None:
        write_table(out, table)
    if save is not None:
        model.save(save)
    if report is not None:
        from rlhf_jax.real_data.fit_report import fit_page

        write_atomically(report, fit_page(model, f"Reward model of {file.name}", level))
    if as_json:
        print(json.dumps(model.summary()))
    else:
        shown = table.drop(columns=["note", *["rank"] * (not model.items)], errors="ignore")
        header = [f"{100 * level:g}% {name}" if name in ("low", "high") else name for name in shown]
        show_table(header, shown.astype(object).where(shown.notna(), "").itertuples(index=False))
        for line in [*model.description(), *model.warnings()]:
            say(line)


def select(
    model: Annotated[Path, typer.Argument(help="A file written by `fit --save`.")],
    candidates: Annotated[Path, typer.Argument(help="A table with prompt (or set), item and the model's features.")],
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="ITEM",
            help="The item to beat. Default: the row marked in a `reference` column, else the prompt's mean.",
        ),
    ] = None,
    delta: Annotated[float, typer.Option(help="The chance that any of the bounds fails.")] = 0.05,
    standard_errors: Annotated[
        float | None, typer.Option(help="Instead, put each bound this many standard errors down.")
    ] = None,
    columns: ColumnsOption = None,
    decimal: DecimalOption = None,
    sheet: SheetName = None,
    as_json: JsonOption = False,
    out: OutOption = None,
    force: ForceOption = False,
) -> None:
    """For each prompt: every candidate's reward and lower bound, and the greedy and pessimistic choice."""
    from rlhf_jax.real_data import selecting
    from rlhf_jax.real_data.model import load_model

    _check_outputs([out], [model, candidates], force)
    use_compilation_cache()
    mapping = assignments("--column", columns)
    table = selecting.select(
        load_model(model),
        candidates,
        reference=reference,
        delta=delta,
        standard_errors=standard_errors,
        columns=mapping,
        decimal=decimal,
        sheet=sheet,
    )
    differing = (table["greedy"] & ~table["pessimistic"]).sum()
    prompts, baseline = table["greedy"].sum(), table.attrs["reference"]
    remark = f"Gains are over {baseline}, and bounds from {table.attrs['bounds']}. "
    remark += f"The choices differ in {differing} of {prompts} prompts."
    for reason, count in table["reason"][table["reason"] != ""].value_counts().items():
        remark += f" In {count} prompt(s), {reason}."
    _deliver(table, out, as_json, " ".join([remark, *table.attrs["notes"]]))


def design(
    pool: Annotated[Path, typer.Argument(help="A table of lists or of pairs. Those that have labels count as done.")],
    budget: Annotated[int, typer.Option(metavar="N", help="How many more labels to collect.")],
    labelled: Annotated[Path | None, typer.Option(help="More lists that already have labels.")] = None,
    repeats: Annotated[bool, typer.Option(help="Whether a list may get several independent labels.")] = True,
    features: FeaturesOption = None,
    columns: ColumnsOption = None,
    decimal: DecimalOption = None,
    sheet: SheetName = None,
    rank_zero: RankZero = None,
    as_json: JsonOption = False,
    out: OutOption = None,
    force: ForceOption = False,
) -> None:
    """Choose the lists to have labelled next, by D-optimal design."""
    from rlhf_jax.real_data.designing import choose_lists

    _check_outputs([out], [pool, labelled], force)
    use_compilation_cache()
    mapping = assignments("--column", columns)
    table = choose_lists(
        pool,
        budget,
        labelled=labelled,
        repeats=repeats,
        features=_names(features),
        columns=mapping,
        decimal=decimal,
        sheet=sheet,
        rank_zero=rank_zero,
    )
    about = table.attrs
    basis = listing(about["features"] + ["item effects"] * about["item_effects"])
    remark = f"{budget} labels on {len(table)} lists, by {basis} (rank {about['rank']})."
    remark += f" Before rounding, log det is within {about['gap']:.1g} of the best."
    remark = " ".join([remark, *about["notes"]])
    _deliver(table, out, as_json, remark)
