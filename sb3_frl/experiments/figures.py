"""The figures of one table."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.typing import ColorType

from sb3_frl.experiments.summary import Cell, Table, describe

#: Labels are the user's text and never mathematics. PDF fonts are embedded as publishers want them.
STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_PANELS = 12


def _colour(index: int) -> ColorType:
    return mpl.colormaps["tab20"]((2 * index) % 20 + (index // 10) % 2)


def _panels(titles: list[str], share_x: bool = False) -> tuple[Figure, list[Axes]]:
    n_columns = min(len(titles), 4)
    n_rows = -(-len(titles) // n_columns)
    figure = Figure((max(3 * n_columns, 6), 2.6 * n_rows + 0.8), layout="constrained")
    axes = list(figure.subplots(n_rows, n_columns, sharex=share_x, sharey=True, squeeze=False).flat)
    for axis, title in zip(axes, titles, strict=False):
        axis.set_title(textwrap.fill(title, 40), fontsize=9)
    for axis in axes[len(titles) :]:
        axis.remove()
    return figure, axes[: len(titles)]


def _legend(figure: Figure, handles: Mapping[str, Any]) -> None:
    per_line = max(2, int(figure.get_figwidth() / 1.7))
    legend = figure.legend(
        handles.values(), ["-"] * len(handles), loc="outside upper center", ncols=per_line, frameon=False
    )
    for text, name in zip(legend.get_texts(), handles, strict=True):  # a name that starts with _ would be left out
        text.set_text(name)


def heat_map(table: Table) -> Figure:
    names = list(table.rows)
    values = np.array(
        [[row[c].reward.mean if c in row else np.nan for c in table.columns] for row in table.rows.values()]
    )
    values = np.column_stack([values, [table.worst(name).reward.mean for name in names]])
    width = 2 + 0.075 * max(map(len, names)) + 0.62 * values.shape[1]
    figure = Figure((width, min(1.7 + 0.32 * len(names), 100)), layout="constrained")
    axis = figure.subplots()
    low, high = min(np.nanmin(values), 0), np.nanmax(values)
    image = axis.imshow(values, cmap="viridis", aspect="auto", vmin=low, vmax=max(high, low + 1e-9))
    for (row, column), value in np.ndenumerate(values):
        if not np.isnan(value):
            shade = "black" if value - low > 0.55 * (high - low) else "white"
            text = f"{value:.0f}" if np.nanmax(np.abs(values)) >= 20 else f"{value:.2f}"
            axis.text(column, row, text, ha="center", va="center", color=shade)
    axis.axvline(len(table.columns) - 0.5, color="white", linewidth=4)
    axis.set_xticks(
        range(values.shape[1]), [*table.columns, "worst case"], rotation=35, ha="right", rotation_mode="anchor"
    )
    axis.set_yticks(range(len(names)), names)
    axis.set(title=table.env, xlabel=table.column_key)
    axis.spines[:].set_visible(False)
    figure.colorbar(image, label="mean test reward")
    return figure


def curves(table: Table, names: list[str]) -> Figure:
    figure, axes = _panels(names)
    handles = {}
    for axis, name in zip(axes, names, strict=True):
        for column, cell in table.rows[name].items():
            rounds, reward = cell.curve()
            colour = _colour(table.columns.index(column))
            (handles[column],) = axis.plot(rounds, reward.mean, color=colour, marker=".")
            axis.fill_between(rounds, reward.low, reward.high, color=colour, alpha=0.15, linewidth=0)
        for cell, dashes in zip(table.baselines, ("--", ":", "-."), strict=False):
            rounds, reward = cell.curve()
            (handles[f"baseline: {describe(cell.labels)}"],) = axis.plot(
                rounds, reward.mean, dashes, color="black", linewidth=1
            )
    figure.supxlabel("round", fontsize=9)
    figure.supylabel("test reward", fontsize=9)
    _legend(figure, handles)
    return figure


def bars(table: Table, panels: dict[str, list[Cell]]) -> Figure:
    figure, axes = _panels(list(panels))
    counts = sorted({cell.runs[0]["n_groups"] for cells in panels.values() for cell in cells})
    columns = table.columns if table.column_key != "n_groups" else [""]
    handles, width = {}, 0.8 / len(counts)
    for axis, cells in zip(axes, panels.values(), strict=True):
        for cell in cells:
            count, (mean, low, high, _) = cell.runs[0]["n_groups"], cell.reward
            place = columns.index(cell.labels.get(table.column_key, "-")) if len(columns) > 1 else 0
            x = place - 0.4 + width * (counts.index(count) + 0.5)
            errors = np.abs([[mean - low], [high - mean]])
            name = "single policy" if count == 1 else f"ensemble of {count}"
            handles[name] = axis.bar(
                x, mean, width, yerr=errors, color=_colour(counts.index(count)), error_kw={"linewidth": 0.8}
            )
        axis.set_xticks(range(len(columns)), columns, rotation=35, ha="right", rotation_mode="anchor")
    figure.supylabel("test reward", fontsize=9)
    _legend(figure, handles)
    return figure


def certificates(table: Table, names: list[str]) -> Figure:
    figure, axes = _panels(names)
    handles = {}
    for axis, name in zip(axes, names, strict=True):
        for column, cell in table.rows[name].items():
            colour, states = _colour(table.columns.index(column)), cell.certified("states")
            if states:
                attackers = range(1, len(states) + 1)
                (handles[column],) = axis.plot(attackers, states, color=colour, marker="o")
                axis.plot(attackers, cell.certified("episodes"), ":", color=colour, marker="x")
        axis.xaxis.set_major_locator(mpl.ticker.MaxNLocator(integer=True, min_n_ticks=1))
        axis.set_ylim(-0.05, 1.05)
    figure.supxlabel("attackers (solid: states, dotted: whole episodes)", fontsize=9)
    figure.supylabel("certified share", fontsize=9)
    _legend(figure, handles)
    return figure


def _pages(name: str, items: list[str]) -> Iterator[tuple[str, list[str]]]:
    for page, start in enumerate(range(0, len(items), _PANELS), start=1):
        yield (name if len(items) <= _PANELS else f"{name}_{page}"), items[start : start + _PANELS]


def all_figures(table: Table) -> Iterator[tuple[str, str, Figure]]:
    """The name, caption and figure of each that the table has data for."""
    if table.rows:
        yield "heat_map", "Mean test reward, and each row's worst case.", heat_map(table)
    for name, page in _pages("curves", list(table.rows)):
        yield name, "Test reward during training, with 95% bootstrap intervals over seeds.", curves(table, page)
    panels = defaultdict(list)
    for cell in table.cells:
        panels[describe(table.without(cell, table.column_key, "n_groups"))].append(cell)
    compared = [title for title, cells in panels.items() if len({cell.runs[0]["n_groups"] for cell in cells}) > 1]
    for name, page in _pages("ensemble", compared):
        yield name, "A single policy against the ensemble.", bars(table, {title: panels[title] for title in page})
    ensembles = [name for name, row in table.rows.items() if any(cell.runs[0]["ensemble"] for cell in row.values())]
    for name, page in _pages("certified", ensembles):
        yield name, "The share of the test states and episodes that is certified.", certificates(table, page)
