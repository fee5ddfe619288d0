import os
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import failing, federated, small, time_flies, weights

from sb3_frl import TooFewAgentsError

MAKERS = {"FedPG": small, "Federated": lambda env, **options: federated(env=env, **options)}


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize(
    ("how", "cause", "n_workers"),
    [
        ("raise", "sensor is unplugged", 1),
        ("raise", "sensor is unplugged", 2),
        ("exit", "lost its process", 2),
        ("hang", "deadline of 300 s", 2),
    ],
)
def test_a_faulty_agent_is_left_out_logged_and_restarted(kind, how, cause, n_workers, tmp_path, caplog):
    switch, sites = tmp_path / "switch", ["CartPole-v1"] * 5
    sites[2] = failing(how, switch)
    model = MAKERS[kind](sites, n_workers=n_workers, n_rounds=1, deadline=300 if how == "hang" else None).learn()
    switch.touch()
    with time_flies(switch):
        assert model.learn().last_report.groups[0].replied.tolist() == [0, 1, 3, 4]
    ((round_, fault),) = model.faults
    assert (round_, fault.agent) == (1, 2)
    assert cause in fault.cause
    assert f"agent 2 {fault.cause}" in caplog.text
    switch.unlink()
    assert len(model.learn().last_report.groups[0].replied) == 5
    assert model.counts["missing"] == 1
    model.close()  # the next test takes over its workers


@pytest.mark.parametrize("kind", MAKERS)
def test_too_few_agents_stop_training_and_leave_the_model_intact(kind, tmp_path):
    switch = tmp_path / "switch"
    model = MAKERS[kind](["CartPole-v1"] * 2 + [failing("raise", switch)] * 3).learn()
    before, steps = weights(model), model.num_timesteps
    switch.touch()
    with pytest.raises(TooFewAgentsError, match="at most 2 of 5"):
        model.learn()
    assert np.array_equal(before, weights(model))
    assert (model.num_rounds, model.num_timesteps) == (2, steps)
    switch.unlink()
    assert model.learn().num_rounds == 4


@pytest.mark.parametrize("kind", MAKERS)
def test_a_bug_in_every_agent_shows_its_traceback_in_the_first_round(kind, tmp_path):
    (tmp_path / "switch").touch()
    model = MAKERS[kind](failing("raise", tmp_path / "switch"), n_workers=2)
    with pytest.raises(TooFewAgentsError, match=r'(?s)Round 0.*helpers\.py", line \d+, in step.*unplugged'):
        model.learn()
    model.close()


def test_ctrl_c_during_the_servers_step_waits_for_the_end_of_the_round():
    def impatient(rows):
        if not Path("pressed").exists():
            Path("pressed").touch()
            os.kill(os.getpid(), signal.SIGINT)
        return rows.mean(axis=0)

    model = small(aggregator=impatient, n_groups=2)
    with pytest.raises(KeyboardInterrupt):
        model.learn()
    assert model.num_rounds == 1
    assert np.array_equal(weights(model.resume()), weights(small(aggregator=impatient, n_groups=2).learn()))
