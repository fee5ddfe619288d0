"""``results.csv``: one row for each run."""

import csv
import io
import re

from sb3_frl.experiments.store import Record, Store
from sb3_frl.storage.files import write_atomically

#: The columns besides the grid's keys, the metrics and an ensemble's shares.
COLUMNS = ("env", "seed", "test_reward", "rounds", "timesteps", "seconds", "error", "run", "model")


def flat_rows(store: Store) -> list[Record]:
    keys, rows = store.plan()["keys"], []
    for run in store.rows():
        last = run.get("curve", [{}])[-1]
        row = {"env": run["env"], **{key: run["labels"].get(key, "") for key in keys}, "seed": run["seed"]}
        outcome = {
            "test_reward": run.get("test_reward"),
            "rounds": last.get("round"),
            "timesteps": last.get("timesteps"),
        }
        outcome |= {
            "seconds": run.get("seconds"),
            **run["metrics"],
            **run.get("ensemble", {}),
            "error": run.get("error"),
            "run": run["key"],
        }
        if (model := store.model(run["key"])).is_file():
            outcome["model"] = model.relative_to(store.folder).as_posix()
        rows.append(row | {name if name not in row else f"{name}_result": value for name, value in outcome.items()})
    return rows


def _as_text(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and re.match(r"[=+\-@\t\r]", value) and not re.fullmatch(r"-[\d.]+(e[-+]\d+)?", value):
        return f"'{value}"
    return value


def write_csv(store: Store) -> list[Record]:
    rows = flat_rows(store)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_as_text, columns))
    writer.writerows([_as_text(row.get(column)) for column in columns] for row in rows)
    write_atomically(store.folder / "results.csv", text.getvalue().encode())
    return rows
