import os

import hypothesis
import pytest

# Idle threads of torch would spin on the core that the other test process needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest test goes first, so that it does not run alone at the end."""
    items.sort(key=lambda item: item.path.name != "test_ray.py")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    """MuJoCo, RL Zoo and the command line write into the working directory."""
    monkeypatch.chdir(tmp_path)
