"""A model file chooses neither how much memory loading takes nor where this process writes."""

import base64
import io
import json
import os
import resource
import zipfile
from pathlib import Path

import pytest
import torch as th
from helpers import federated, small
from stable_baselines3 import SAC

from sb3_frl import EnsembleVotingPolicy, FedPG
from sb3_frl.storage import codec


def array(dtype, *shape):
    return {":type:": "array", "dtype": dtype, "shape": shape, "items": [0]}


def discrete(n):
    return {":type:": "Discrete", "n": n, "start": 0, "dtype": "int64"}


def rewrite(name, change):
    with zipfile.ZipFile("model.zip") as archive:
        files = {entry: archive.read(entry) for entry in archive.namelist()}
    with zipfile.ZipFile("model.zip", "w") as archive:
        for entry, content in (files | {name: change(files[name])}).items():
            archive.writestr(entry, content)


def saved_with(model, section, changes):
    def change(content):
        data = json.loads(content)
        data[section] |= changes
        return json.dumps(data)

    model.save("model")
    rewrite("data", change)


@pytest.fixture(autouse=True)
def little_memory_is_touched():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    yield
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 500_000  # kB


def ensemble():
    return small(n_groups=2).policy


@pytest.mark.parametrize(
    ("make", "section", "changes", "message"),
    [
        (small, "settings", {"action_space": discrete(10**9)}, "above the limit"),
        (small, "settings", {"observation_space": discrete(10**9)}, "above the limit"),
        (small, "settings", {"action_space": discrete(10**7)}, "do not fit"),
        (small, "settings", {"policy_kwargs": {"net_arch": [5000, 5000]}}, "do not fit"),
        (small, "settings", {"policy_kwargs": {"net_arch": [1] * 100_000}}, "do not fit"),
        (small, "settings", {"n_agents": 10_000, "n_groups": 10_000, "aggregator": "fedavg"}, "do not fit"),
        (small, "settings", {"gamma": array("U100", 10**8)}, "damaged"),
        (small, "settings", {"gamma": array("float64", -(10**5), -(10**5))}, "damaged"),
        (small, "settings", {"gamma": [array("float64", 10**7)] * 400}, "above the limit"),
        (small, "env", {"frame_stack": 10**9}, "stacked frames"),
        (small, "env", {"frame_stack": 2, "n_envs": 10**9}, "lower n_envs"),
        (federated, "settings", {"envs_per_site": 10**9}, "envs_per_site"),
        (lambda: federated(SAC), "settings", {"policy_kwargs": {"n_critics": 10**9}}, "do not fit"),
        (ensemble, "settings", {"0.net_arch": [10**6, 10**6]}, "do not fit"),
        (ensemble, "settings", {"0.action_space": discrete(10**7)}, "do not fit"),
    ],
)
def test_a_small_file_cannot_ask_for_much_memory(make, section, changes, message):
    saved_with(model := make(), section, changes)
    with pytest.raises(ValueError, match=message):
        type(model).load("model")


class Zeros:
    def __reduce__(self):
        return bytearray, (10**9,)


@pytest.mark.parametrize("kind", ["expanded", "compressed", "made on loading"])
def test_tensors_are_no_larger_than_their_file(kind):
    content, packed = io.BytesIO(), io.BytesIO()
    tensors = {"expanded": th.zeros(1).expand(10**9), "compressed": th.zeros(10**6), "made on loading": Zeros()}
    th.save({"weight": tensors[kind]}, content)
    with zipfile.ZipFile(content) as plain, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in plain.namelist():
            archive.writestr(name, plain.read(name))
    ensemble().save("model")
    rewrite("policy.pth", lambda _: (packed if kind == "compressed" else content).getvalue())
    with pytest.raises(ValueError, match="do not trust it"):
        EnsembleVotingPolicy.load("model")


def test_a_loaded_model_logs_only_below_its_own_folder_or_where_it_is_told():
    small(tensorboard_log="run/logs").learn().save("run/model")
    FedPG.load("run/model").learn()
    assert len(os.listdir("run/logs/FedPG_1")) == 2
    for elsewhere in ("elsewhere", "run/../elsewhere", Path("elsewhere").absolute()):
        small(tensorboard_log=elsewhere).save("run/model")
        with pytest.warns(UserWarning, match="pass tensorboard_log="):
            FedPG.load("run/model").learn()
        assert os.listdir() == ["run"]
    FedPG.load("run/model", tensorboard_log="elsewhere").learn()
    assert os.listdir("elsewhere") == ["FedPG_1"]


def test_another_pythons_bytecode_is_refused_and_not_run():
    def rate(progress):
        return 0.5

    (entry,) = codec.encode_entries({"rate": rate}).values()
    assert codec.decode_entries({"rate": entry}, {}, True)["rate"](1) == 0.5
    unnamed, code = {key: value for key, value in entry.items() if key != "python"}, rate.__code__.co_code
    assert codec.decode_entries({"rate": unnamed}, {}, True)["rate"](1) == 0.5
    older = base64.b64decode(entry["base64"]).replace(code, bytes([151]) + code[1:])  # RESUME in Python 3.11
    for foreign in (entry | {"python": "3.99"}, unnamed | {"base64": base64.b64encode(older)}):
        with pytest.raises(ValueError, match=r"another version of Python.*custom_objects"):
            codec.decode_entries({"rate": foreign}, {}, True)
