"""A sweep's report: one self-contained page, with its figures and tables as files for a paper."""

import base64
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from sb3_frl import extras
from sb3_frl.experiments import markup
from sb3_frl.experiments.comparison import MOST_PAIRED, Comparison
from sb3_frl.experiments.store import Store, warnings_of
from sb3_frl.experiments.summary import Table, describe, tables
from sb3_frl.experiments.table import write_csv
from sb3_frl.storage.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class _Section:
    """A part of the page. What is added to it is also written as files, whose names begin with its own."""

    def __init__(self, heading: str, name: str, folder: Path) -> None:
        self.heading, self._name, self._folder = heading, name, folder
        self.parts: list[dict[str, object]] = []

    def _write(self, kind: str, name: str, suffix: str, content: bytes) -> None:
        stem = re.sub(r"[^\w-]", "_", f"{self._name}_{name}" if name else self._name)
        write_atomically(self._folder / kind / f"{stem}.{suffix}", content)

    def add_table(self, name: str, caption: str, lines: list[list[str]], folded: bool = False) -> None:
        if len(lines) > 1:
            self._write("tables", name, "md", markup.markdown(lines).encode())
            self._write("tables", name, "tex", markup.latex(lines).encode())
            self.parts.append({"caption": caption, "lines": lines, "folded": folded})

    def add_figure(self, name: str, figure: Figure) -> None:
        for suffix, metadata in (("pdf", {"CreationDate": None}), ("png", {})):
            figure.savefig(content := io.BytesIO(), format=suffix, dpi=160, metadata=metadata)
            self._write("figures", name, suffix, content.getvalue())
            figure.set_layout_engine("none")  # laying it out takes half of the time, and once is enough
        png, width = base64.b64encode(content.getvalue()).decode(), round(100 * figure.get_figwidth())
        self.parts.append({"caption": figure.get_suptitle(), "png": png, "width": width})

    def add_comparison(self, comparison: Comparison) -> None:
        from sb3_frl.experiments.figures import ranking

        if len(comparison.iqm) < 2:
            return
        caption = "The interquartile mean (IQM) is the mean of the middle half of the runs."
        if comparison.scaled:
            caption += " Each env's rewards are scaled from 0 for its worst run to 1 for its best."
        self.add_table("ranking", caption, comparison.iqm_lines())
        self.add_figure("ranking", ranking(comparison))
        caption = "The probability that the row's run beats the column's, with the same seed and attack. A tie is half."
        caption += f" Only the first {MOST_PAIRED} are shown." * (len(comparison.iqm) > MOST_PAIRED)
        self.add_table("improvement", caption, comparison.improvement_lines())


def _sections(all_tables: list[Table], metrics: list[str], folder: Path) -> Iterator[_Section]:
    from sb3_frl.experiments.figures import all_figures

    if len(all_tables) > 1:
        section = _Section("Across envs", "all_envs", folder)
        section.add_comparison(Comparison(all_tables))
        yield section
    for table in all_tables:
        section = _Section(table.env, table.env, folder)
        section.add_table("", "Mean test reward after training.", table.lines())
        section.add_table("baselines", "Plain averaging with no attack.", table.baseline_lines(metrics))
        if any(len(cell.runs) >= 4 for cell in table.cells):  # below that it is the mean
            section.add_table("iqm", "The interquartile mean of each cell.", table.iqm_lines(), folded=True)
        for name in metrics:
            section.add_table(f"metric_{name}", f"Mean {name}.", table.metric_lines(name))
        section.add_comparison(Comparison([table]))
        for name, figure in all_figures(table):
            section.add_figure(name, figure)
        yield section


def report(folder: str | os.PathLike) -> Path:
    """Write ``results.csv``, ``report.html``, ``figures/`` and ``tables/`` into a sweep's folder. Returns the page."""
    store = Store(folder)
    plan, runs = store.plan(), store.rows()
    write_csv(store)
    jinja2 = extras.require("jinja2", "A report", "report")
    matplotlib = extras.require("matplotlib", "A report", "report")
    from sb3_frl.experiments.figures import STYLE

    with matplotlib.rc_context(STYLE):
        sections = list(_sections(tables(plan["keys"], runs), list(plan["metrics"]), store.folder))
    finished = [run for run in runs if "test_reward" in run]
    template = jinja2.Template(
        Path(__file__).with_name("report.html.j2").read_text("utf-8"), autoescape=True, trim_blocks=True
    )
    page = template.render(
        title=plan["title"],
        n_planned=len(plan["runs"]),
        n_finished=len(finished),
        seeds=sorted({run["seed"] for run in plan["runs"]}),
        uncertified=any(1 < run["n_groups"] <= 2 * len(run["byzantine"]) for run in finished),
        sections=[section for section in sections if section.parts],
        failures=[f"{r['env']}, {describe(r['labels'])}, seed {r['seed']}: {r['error']}" for r in runs if "error" in r],
        warnings=warnings_of(runs),
        versions=sorted({f"{name} {version}" for run in finished for name, version in run["versions"].items()}),
    )
    write_atomically(store.folder / "report.html", page.encode())
    return store.folder / "report.html"
