"""A sweep's report: one self-contained page, with its figures and tables as files for a paper."""

import base64
import io
import os
import re
from collections import Counter
from pathlib import Path

from sb3_frl import extras
from sb3_frl.experiments import markup
from sb3_frl.experiments.store import Store
from sb3_frl.experiments.summary import Table, describe, tables
from sb3_frl.experiments.table import write_csv
from sb3_frl.storage.files import write_atomically


def _section(table: Table, folder: Path) -> dict[str, object]:
    """Write a table's files, and return what the page shows of it."""
    import matplotlib as mpl

    from sb3_frl.experiments.figures import STYLE, all_figures

    stem, lines, shown = re.sub(r"[^\w-]", "_", table.env), table.lines(), []
    write_atomically(folder / "tables" / f"{stem}.md", markup.markdown(lines).encode())
    write_atomically(folder / "tables" / f"{stem}.tex", markup.latex(lines).encode())
    with mpl.rc_context(STYLE):
        for name, caption, figure in all_figures(table):
            for suffix, metadata in (("pdf", {"CreationDate": None}), ("png", {})):
                content = io.BytesIO()
                figure.savefig(content, format=suffix, dpi=160, metadata=metadata)
                write_atomically(folder / "figures" / f"{stem}_{name}.{suffix}", content.getvalue())
            png = base64.b64encode(content.getvalue()).decode()
            shown.append({"caption": caption, "png": png, "width": round(100 * figure.get_figwidth())})
    return {"env": table.env, "lines": lines, "figures": shown}


def report(folder: str | os.PathLike) -> Path:
    """Write ``results.csv``, ``report.html``, ``figures/`` and ``tables/`` into a sweep's folder. Returns the page."""
    store = Store(folder)
    plan, runs = store.plan(), store.rows()
    write_csv(store)
    jinja2 = extras.require("jinja2", "A report", "report")
    extras.require("matplotlib", "A report", "report")
    finished = [run for run in runs if "test_reward" in run]
    template = jinja2.Template(
        Path(__file__).with_name("report.html.j2").read_text("utf-8"), autoescape=True, trim_blocks=True
    )
    warned = Counter(warning for run in finished for warning in run["warnings"])
    page = template.render(
        title=plan["title"],
        n_planned=len(plan["runs"]),
        n_finished=len(finished),
        seeds=sorted({run["seed"] for run in plan["runs"]}),
        uncertified=any(1 < run["n_groups"] <= 2 * len(run["byzantine"]) for run in finished),
        sections=[_section(table, store.folder) for table in tables(plan["keys"], runs)],
        failures=[f"{r['env']}, {describe(r['labels'])}, seed {r['seed']}: {r['error']}" for r in runs if "error" in r],
        warnings=[f"In {count} runs: {warning}" for warning, count in warned.items()],
        versions=sorted({f"{name} {version}" for run in finished for name, version in run["versions"].items()}),
    )
    write_atomically(store.folder / "report.html", page.encode())
    return store.folder / "report.html"
