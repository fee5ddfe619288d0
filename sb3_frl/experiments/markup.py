"""Tables of text as Markdown and LaTeX. Labels are the user's, and stay text."""

import re

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "\n": " "}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


def markdown(lines: list[list[str]]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\|<>*`&~$]|(?<!\w)_|_(?!\w)|(?<=\])[(\[]", r"\\\g<0>", text.replace("\n", " "))

    rows = [[escape(text) for text in line] for line in lines]
    rows.insert(1, ["---"] * len(rows[0]))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def latex(lines: list[list[str]]) -> str:
    """A ``tabular`` for the booktabs package."""
    rows = [" & ".join("{" + "".join(_LATEX.get(c, c) for c in text) + "}" for text in line) + r" \\" for line in lines]
    start = r"\begin{tabular}{l" + "r" * (len(lines[0]) - 1) + "}"
    return "\n".join([start, r"\toprule", rows[0], r"\midrule", *rows[1:], r"\bottomrule", r"\end{tabular}", ""])
