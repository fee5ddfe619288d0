import subprocess
import sys
from pathlib import Path

from sb3_frl.algorithms import configs


def test_the_zoo_trains_continues_enjoys_and_optimises_every_config():
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("zoo_scenario.py")], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert [line.split()[0] for line in result.stdout.splitlines() if line.endswith("passed")] == configs.names()
