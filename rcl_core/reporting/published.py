"""The values of the paper's Tables 1 to 6, and its differences from this implementation."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pandas as pd

from rcl_core.reporting import tables
from rcl_core.reporting.blocks import Table

# By table number: the function that lays it out, and a remark for its caption.
_LAYOUTS: dict[int, tuple[Callable[[pd.DataFrame], Table], str]] = {
    1: (partial(tables.build_top1_table, metric="finetune_top1"), "ViT-B/16 unless stated."),
    2: (partial(tables.build_top1_table, metric="probe_top1"), "ViT-B/16."),
    3: (tables.build_shift_table, "ViT-B/16 on ImageNet-LT."),
    4: (tables.build_ood_table, "ViT-B/16. The first ten rows use balanced ImageNet, and the rest name no score."),
    5: (tables.build_angle_table, "ViT-B/16 on ImageNet-LT."),
    6: (tables.build_size_table, ""),
}


@cache
def _load_all_published_rows() -> pd.DataFrame:
    rows = pd.read_csv(Path(__file__).with_name("published.csv"))
    title_suffixes = rows["backbone"].map({"ResNet-50": " (ResNet-50)"}).fillna("")
    return rows.assign(title=rows["method"] + title_suffixes, dataset=rows["dataset"].replace("mean", "Mean"))


def load_published_rows(table_number: int) -> pd.DataFrame:
    """Return one of the paper's tables as result rows, without the columns `seed` and `score`."""
    rows = _load_all_published_rows()
    return rows[rows["table"] == table_number]


def build_quoted_table(table_number: int) -> Table:
    """Return one of the paper's tables in the layout of the measured one, marked as quoted."""
    build_table, remark = _LAYOUTS[table_number]
    table = build_table(load_published_rows(table_number))
    caption = f"Quoted from the paper's Table {table_number}, and not measured here. {table.caption} {remark}"
    return replace(table, name=f"{table.name}_quoted", caption=caption.strip(), is_quoted=True)


def build_departures_table() -> Table:
    """Return the differences between the paper, its authors' release and this implementation."""
    cells = pd.read_csv(Path(__file__).with_name("departures.csv"), dtype=str)
    return Table("departures", "Differences other than the scale.", cells, is_prose=True)
