"""The examples and every snippet in the docs run."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sb3_frl.cli import app

ROOT = Path(__file__).parent.parent
#: Each example's arguments for a small run, and something that it prints.
EXAMPLES = {
    "quick_start.py": ([], "Test reward"),
    "attack_against_defence.py": (["--rounds", "2"], "history"),
    "ppo_ensemble.py": (["--steps", "1"], "certified_states_2"),
    "custom_rule_and_attack.py": (["--rounds", "2"], "shortest"),
    "reputation_rule.py": (["2"], "attackers"),
    "validating_rule.py": (["2"], "Test reward"),
    "sleeper_attack.py": (["2"], "fedavg"),
    "sites_that_differ.py": (["--steps", "1"], "(attacker)"),
}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_example(path, monkeypatch, capsys):
    arguments, expected = EXAMPLES[path.name]
    monkeypatch.setattr(sys, "argv", [str(path), *arguments])
    runpy.run_path(str(path), run_name="__main__")
    assert expected in capsys.readouterr().out


def snippets(page):
    """The language and text of each code block, but for those marked as needing what a test does not have."""
    blocks = re.findall(r"(<!-- not run[^\n]*\n)?```(\w+)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    return [(language, text) for marked, language, text in blocks if not marked]


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_snippets(page):
    """A page's Python blocks share their names. A YAML block that starts with a file's name is saved under it."""
    names = {"__name__": "__main__"}
    for language, text in snippets(page):
        if language == "python":
            exec(compile(text, str(page), "exec"), names)
        elif language == "yaml":
            Path(re.match(r"# (\S+\.yml)", text)[1]).write_text(text)
        for line in text.splitlines() if language == "bash" else []:
            if line.startswith("sb3-frl "):
                result = CliRunner().invoke(app, shlex.split(line, comments=True)[1:], catch_exceptions=False)
                assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
