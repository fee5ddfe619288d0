"""The operator's view in a terminal: a live table. Anything else gets a line every ten seconds."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from sb3_frl.network.status import Status

_FROM_SITES = {"name": 16, "last fault": 40}


def view(status: Status, width: int, height: int) -> Group:
    """If not all sites fit, those that need attention come first. A narrow terminal leaves out some counts."""
    room, sites = max(height - 6, 1), list(status.sites)
    if len(sites) > room:
        sites = sorted(sites, key=lambda site: not site.needs_attention)[:room]
    headings = [name for name in sites[0].cells() if width >= 120 or name not in ("replies", "refused", "faults")]
    table = Table(box=None, pad_edge=False, padding=(0, 1 + (width >= 120), 0, 0))
    for heading in headings:
        table.add_column(heading, no_wrap=heading not in _FROM_SITES, max_width=_FROM_SITES.get(heading))
    for site in sites:
        cells = site.cells()
        texts = [Text(cells[heading], no_wrap=True, overflow="ellipsis") for heading in headings]
        table.add_row(*texts, style="red" if site.needs_attention else None)
    more = len(status.sites) - len(sites)
    return Group(Text(status.headline, "bold"), table, *([Text(f"and {more:,} more")] if more else []))


@contextlib.contextmanager
def watching(status: Callable[[], Status]) -> Iterator[None]:
    console, done = Console(stderr=True), threading.Event()
    if console.is_terminal:
        with Live(console=console, get_renderable=lambda: view(status(), *console.size), refresh_per_second=2):
            yield
        return

    def report() -> None:
        while not done.wait(10):
            console.out(status().headline, highlight=False)

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()
