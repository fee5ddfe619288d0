import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# Starting Ray probes outside addresses, so it runs where there is nothing but loopback. The process namespace
# ends with the scenario, and takes all of Ray's processes with it.
ISOLATED = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc", "--map-root-user"]
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]


def test_training_on_a_two_node_cluster():
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, ip (iproute2) and the right to make network namespaces")
    tests = Path(__file__).parent
    with tempfile.TemporaryDirectory() as home:  # short, for Ray's socket paths
        variables = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "PYTHONPATH": os.pathsep.join([str(tests.parent), str(tests.parents[1])]),
        }
        variables |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        command = [*ISOLATED, sys.executable, tests / "ray_scenario.py"]
        result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("passed") == 3
