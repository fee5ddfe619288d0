"""The status page. It has no script, and everything in it is escaped."""

import jinja2
import numpy as np

from sb3_frl.network.status import Status

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("sb3_frl.network", "."), autoescape=True)


def render(status: Status) -> str:
    chart = None
    if len(status.curve) > 1:
        points = np.array(status.curve)
        low, high = points.min(axis=0), points.max(axis=0)
        shares = (points - low) / np.where(high > low, high - low, 1)
        chart = {"low": low, "high": high, "line": " ".join(f"{x:.4f},{1 - y:.4f}" for x, y in shares)}
    return _TEMPLATES.get_template("page.html.j2").render(status=status, chart=chart)
