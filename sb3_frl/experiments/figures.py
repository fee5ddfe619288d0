"""The figures of a report. Each has a title that says what it shows, so that it can stand alone."""

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType

from sb3_frl.experiments.comparison import Comparison
from sb3_frl.experiments.store import Record
from sb3_frl.experiments.summary import Cell, Table, describe, digits_for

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


def _title(figure: Figure, text: str) -> None:
    figure.suptitle(textwrap.fill(text, int(12 * figure.get_figwidth())), fontsize=10)


def _panels(title: str, titles: list[str], share_y: bool = True) -> tuple[Figure, list[Axes]]:
    n_columns = min(len(titles), 3 if len(titles) in (5, 6, 9) else 4)
    n_rows = -(-len(titles) // n_columns)
    figure = Figure((max(2.8 * n_columns, 5) + 1.5, 2.4 * n_rows + 0.9), layout="constrained")
    _title(figure, title)
    axes = list(figure.subplots(n_rows, n_columns, sharey=share_y, squeeze=False).flat)
    for axis, text in zip(axes, titles, strict=False):
        axis.set_title(textwrap.fill(text, 32), fontsize=9)
    for axis in axes[len(titles) :]:
        axis.remove()
    return figure, axes[: len(titles)]


def _legend(figure: Figure, handles: Mapping[str, Any], title: str | None = None) -> None:
    legend = figure.legend(
        handles.values(), ["-"] * len(handles), loc="outside right center", title=title, alignment="left", frameon=False
    )
    for text, name in zip(legend.get_texts(), handles, strict=True):  # a name that starts with _ would be left out
        text.set_text(textwrap.fill(name, 24))


def _whole_numbers() -> mpl.ticker.Locator:
    return mpl.ticker.MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)


def heat_map(table: Table) -> Figure:
    names = list(table.rows)
    values = np.array([[cell.reward.value if cell else np.nan for cell in table.cells_of(name)] for name in names])
    width = max(2 + 0.075 * max(map(len, names)) + 0.62 * values.shape[1], 5)
    figure = Figure((width, min(1.9 + 0.32 * len(names), 100)), layout="constrained")
    _title(figure, f"{table.env}: mean test reward after training")
    axis = figure.subplots()
    low, high = min(np.nanmin(values), 0), np.nanmax(values)
    image = axis.imshow(values, cmap="viridis", aspect="auto", vmin=low, vmax=max(high, low + 1e-9))
    digits = 0 if np.nanmax(np.abs(values)) >= 100 else digits_for(values.flat)
    for (row, column), value in np.ndenumerate(values):
        if not np.isnan(value):
            shade = "black" if value - low > 0.55 * (high - low) else "white"
            axis.text(column, row, f"{value:.{digits}f}", ha="center", va="center", color=shade)
    if table.has_worst_case:
        axis.axvline(len(table.columns) - 0.5, color="white", linewidth=4)
    axis.set_xticks(range(values.shape[1]), table.header(), rotation=35, ha="right", rotation_mode="anchor")
    axis.set_yticks(range(len(names)), names)
    axis.set_xlabel(table.column_key)
    axis.spines[:].set_visible(False)
    figure.colorbar(image, label="test reward")
    return figure


def curves(table: Table, names: list[str]) -> Figure:
    figure, axes = _panels(f"{table.env}: mean test reward during training, with 95% intervals over seeds", names)
    handles, references = {}, {}
    for axis, name in zip(axes, names, strict=True):
        for column, cell in table.rows[name].items():
            rounds, reward = cell.curve()
            colour = _colour(table.columns.index(column))
            (handles[column],) = axis.plot(rounds, reward.value, color=colour, marker=".")
            axis.fill_between(rounds, reward.low, reward.high, color=colour, alpha=0.15, linewidth=0)
        styles = itertools.cycle(itertools.product(("black", "gray"), ("--", ":", "-.")))
        for cell, (colour, dashes) in zip(table.baselines, styles, strict=False):
            rounds, reward = cell.curve()
            (line,) = axis.plot(rounds, reward.value, dashes, color=colour, linewidth=1)
            references[f"baseline: {describe(cell.labels)}"] = line
        axis.xaxis.set_major_locator(_whole_numbers())
        axis.set_xlim(left=0)
    figure.supxlabel("round", fontsize=9)
    figure.supylabel("test reward", fontsize=9)
    if table.column_key or references:
        _legend(figure, handles | references, table.column_key)
    return figure


def _doubting(cell: Cell) -> Record | None:
    """The first run in which some agent's trust is ever below 1."""
    doubts = (run for run in cell.runs if any(set(point["trust"]) - {None, 100} for point in run.get("trust", ())))
    return next(doubts, None)


def trust(table: Table, cells: list[Cell]) -> Figure:
    """Attackers are other agents in each seed, so a panel shows one run."""
    runs = [_doubting(cell) or cell.runs[0] for cell in cells]
    titles = [f"{describe(cell.labels)}, seed {run['seed']}" for cell, run in zip(cells, runs, strict=True)]
    figure, axes = _panels(f"{table.env}: each agent's trust during training", titles, share_y=False)
    handles = {}
    for axis, run in zip(axes, runs, strict=True):
        values = np.array([point["trust"] for point in run["trust"]], float).T / 100
        rounds, agents = [0, *(point["round"] for point in run["trust"])], np.arange(len(values) + 1) - 0.5
        image = axis.pcolormesh(rounds, agents, values, cmap="viridis", vmin=0, vmax=1, rasterized=True)
        if attackers := run["byzantine"]:
            marks = [1.02 * rounds[-1]] * len(attackers), attackers
            (handles["attacker"],) = axis.plot(*marks, "<", color="tab:red", markersize=3.5, clip_on=False)
        axis.set(xlim=(0, rounds[-1]), ylim=(agents[-1], agents[0]))
        axis.xaxis.set_major_locator(_whole_numbers())
        axis.yaxis.set_major_locator(_whole_numbers())
    figure.supxlabel("round", fontsize=9)
    figure.supylabel("agent", fontsize=9)
    figure.colorbar(image, ax=axes, label="trust (white: not known)", aspect=30)
    if handles:
        _legend(figure, handles)
    return figure


def ranking(comparison: Comparison) -> Figure:
    names, (values, lows, highs, _) = list(comparison.iqm), np.array(list(comparison.iqm.values())).T
    labels = list(map(comparison.label, names))
    figure = Figure((5 + 0.07 * max(map(len, labels)), min(1.2 + 0.26 * len(names), 100)), layout="constrained")
    pooled = ", over seeds and attacks" * any(map(comparison.attacks, names))
    _title(figure, f"{comparison.title}: interquartile mean (IQM) with its 95% interval{pooled}")
    axis = figure.subplots()
    axis.hlines(range(len(names)), lows, highs, color=_colour(0), linewidth=5, alpha=0.4)
    axis.plot(values, range(len(names)), "o", color=_colour(0))
    axis.set_yticks(range(len(names)), labels)
    axis.set(xlabel=comparison.score_name, ylim=(len(names) - 0.5, -0.5))
    axis.grid(axis="x", alpha=0.3)
    return figure


def bars(table: Table, panels: dict[str, list[Cell]]) -> Figure:
    figure, axes = _panels(f"{table.env}: a single policy against the ensemble, with 95% intervals", list(panels))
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
    if len(columns) > 1:
        figure.supxlabel(table.column_key, fontsize=9)
    figure.supylabel("mean test reward", fontsize=9)
    _legend(figure, handles)
    return figure


def certificates(table: Table, names: list[str]) -> Figure:
    figure, axes = _panels(f"{table.env}: the share of test play whose actions attackers cannot change", names)
    handles = {}
    for axis, name in zip(axes, names, strict=True):
        for column, cell in table.rows[name].items():
            colour, states = _colour(table.columns.index(column)), cell.certified("states")
            if states:
                attackers = range(1, len(states) + 1)
                (handles[column],) = axis.plot(attackers, states, color=colour, marker="o")
                axis.plot(attackers, cell.certified("episodes"), ":", color=colour, marker="x")
        axis.xaxis.set_major_locator(_whole_numbers())
        axis.set_ylim(-0.05, 1.05)
    kinds = {"states": Line2D([], [], color="black", marker="o")}
    kinds["whole episodes"] = Line2D([], [], color="black", marker="x", linestyle=":")
    figure.supxlabel("attackers that the certificate covers", fontsize=9)
    figure.supylabel("certified share", fontsize=9)
    _legend(figure, handles | kinds, table.column_key)
    return figure


def _pages[T](name: str, items: list[T]) -> Iterator[tuple[str, list[T]]]:
    for page, start in enumerate(range(0, len(items), _PANELS), start=1):
        yield (name if len(items) <= _PANELS else f"{name}_{page}"), items[start : start + _PANELS]


def all_figures(table: Table) -> Iterator[tuple[str, Figure]]:
    """Each that the table has data for, with its file's name."""
    if table.rows:
        yield "heat_map", heat_map(table)
    for name, page in _pages("curves", list(table.rows)):
        yield name, curves(table, page)
    panels = defaultdict(list)
    for cell in table.cells:
        panels[describe(table.without(cell, table.column_key, "n_groups"))].append(cell)
    compared = [title for title, cells in panels.items() if len({cell.runs[0]["n_groups"] for cell in cells}) > 1]
    for name, page in _pages("ensemble", compared):
        yield name, bars(table, {title: panels[title] for title in page})
    ensembles = [name for name, row in table.rows.items() if any(cell.runs[0]["ensemble"] for cell in row.values())]
    for name, page in _pages("certified", ensembles):
        yield name, certificates(table, page)
    for name, cells in _pages("trust", list(filter(_doubting, table.cells))):
        yield name, trust(table, cells)
