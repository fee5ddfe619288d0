import numpy as np
import pytest
from helpers import small, weights
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import cdist, pdist

from sb3_frl import aggregate, geometry, register_attack
from sb3_frl.aggregators import make_pipeline
from sb3_frl.aggregators.base import Round, Rule
from sb3_frl.attacks import ATTACKS, search
from sb3_frl.federation.adversary import Adversary, Target, make_attack
from sb3_frl.federation.placement import deal, place

FORGING = [name for name, cls in ATTACKS.built_in.items() if cls.poison is None and name != "backdoor"]


def honest(n=10, d=30, seed=0):
    generator = np.random.default_rng(seed)
    return generator.normal(size=(n, d)) + 0.5 * generator.normal(size=d)


def attacked(attack, rows, f=3, rule="median", **options):
    rows, bad = rows.copy(), np.arange(len(rows)) < f
    agents, parameters = np.arange(len(rows)), np.linspace(-1, 1, rows.shape[1], dtype=np.float32)
    target = Target(Round(0, 0, agents, 0 * agents, parameters), rows, bad, make_pipeline(rule), [], None, None)
    (notes,) = Adversary(*make_attack(attack, options), lambda _: range(f), 0).rewrite([target], 0)
    return rows, notes


def test_blind_attacks_send_what_they_are_defined_to():
    rows = honest(d=4000)
    assert np.array_equal(attacked("sign_flip", rows)[0][:3], -2.5 * rows[:3])
    assert not attacked("zero", rows)[0][:3].any()
    assert np.isnan(attacked("nan", rows)[0][:3]).all()
    assert attacked("random_noise", rows)[0][:3].var() == pytest.approx(1000, rel=0.05)
    offset = attacked("variance", rows)[0][0] - rows[:3].mean(axis=0)
    assert np.linalg.norm(offset) == pytest.approx(1.5 * pdist(rows[:3]).max())


def test_trim_goes_past_the_opposing_extreme_by_at_most_a_factor_of_two():
    rows = honest(d=200) + np.linspace(-4, 4, 200)
    forged, up = attacked("trim", rows)[0][:3], rows.mean(axis=0) > 0
    extreme = np.where(up, rows.min(axis=0), rows.max(axis=0))
    assert np.where(up, forged <= extreme, forged >= extreme).all()
    assert ((forged / extreme >= 0.5) & (forged / extreme <= 2)).all()
    own = rows[:3]
    steps = (own.mean(axis=0) - attacked("trim", rows, knowledge="partial")[0][:3]) / own.std(axis=0)
    assert (np.abs(steps * np.sign(own.mean(axis=0)) - 3.5) <= 0.5).all()


@given(st.integers(0, 1000), st.sampled_from([1e-8, 1.0, 1e8]), st.sampled_from(["std", "sgn", "uv"]))
def test_min_max_and_min_sum_sit_on_their_bounds_at_any_scale(seed, scale, kind):
    rows = honest(seed=seed) * scale
    mean = rows.mean(axis=0)
    for name, measure in {"min_max": np.max, "min_sum": np.sum}.items():
        bound = measure(cdist(rows, rows, "sqeuclidean"), axis=1).max()
        forged = attacked(name, rows, perturbation=kind)[0][0]
        assert measure(cdist([forged], rows, "sqeuclidean")) <= bound * (1 + 1e-9)
        assert measure(cdist([mean + 1.01 * (forged - mean)], rows, "sqeuclidean")) > bound


def test_alie_ipm_and_mimic_match_their_formulas():
    rows = honest(n=30)
    mean, z = rows.mean(axis=0), stats.norm.ppf((30 - 16) / 21)
    np.testing.assert_allclose(attacked("alie", rows, 9, z="paper")[0][0], mean - z * rows.std(axis=0))
    np.testing.assert_allclose(attacked("ipm", rows, 9, epsilon=0.5)[0][0], -0.5 * mean)
    assert cdist(attacked("mimic", rows, 9)[0][:1], rows[9:]).min() == 0


@pytest.mark.parametrize("options", [{}, {"search": "paper", "zeta_hat": 5.0}])
def test_normalized_sends_the_row_of_equations_6_and_9(options):
    rows = honest()
    sent, notes = attacked("normalized", rows, **options)
    before = np.median(rows, axis=0)
    direction = before / np.linalg.norm(before) - notes["lambda"] * np.sign(rows.mean(axis=0))
    np.testing.assert_allclose(sent[0], notes["zeta"] * direction / np.linalg.norm(direction))
    assert geometry.angle(np.median(sent, axis=0), before) > 25


def test_normalizeds_variants_and_perturbations_all_differ():
    variants = [{}, {"perturbation": "uv"}, {"perturbation": "std"}]
    variants += [{switch: False} for switch in ("direction_stage", "magnitude_stage", "normalization")]
    results = [attacked("normalized", honest(), search="paper", **options) for options in variants]
    assert len({rows[0].tobytes() for rows, _ in results}) == 6
    assert results[3][1]["lambda"] == 0.83
    assert "zeta" not in results[4][1]


def test_the_papers_search_moves_up_first_and_then_by_thirds():
    class Identity:
        oracle = staticmethod(lambda row: row)

    # Harm peaks at 2.1: 1 -> 2 (up) -> 7/3 (better, up) -> 7/3 - 1/9 (worse, down).
    assert search.walk(Identity, lambda x: x, lambda x: 5 - abs(x - 2.1), 1.0, moves=3) == pytest.approx(20 / 9)


@pytest.mark.parametrize("rule", ["median", "krum", "fedpg_br", ["arc", "nnm", "trimmed_mean"]], ids=str)
def test_adaptive_opposes_the_honest_mean_at_least_as_much_as_its_candidates(rule):
    rows = honest()

    def progress(attack):
        return aggregate(attacked(attack, rows, rule=rule)[0], rule, batch_size=1) @ rows[3:].mean(axis=0)

    others = ["normalized", "shejwalkar", "alie", "ipm", "min_max", "min_sum", "mimic", "decoy", "frame"]
    assert progress("adaptive") <= min(map(progress, others)) + 1e-9


@pytest.mark.parametrize("attack", sorted(set(FORGING) - {"random_noise", "nan"}))
def test_attacks_follow_the_scale_of_the_updates_and_survive_zeros(attack):
    rows = honest()
    np.testing.assert_allclose(attacked(attack, rows * 2.0**-20)[0] * 2.0**20, attacked(attack, rows)[0], atol=1e-6)
    assert np.isfinite(attacked(attack, np.zeros((10, 5)))[0]).all()


@pytest.mark.parametrize("attack", FORGING)
def test_partial_knowledge_uses_no_honest_row_and_no_attack_changes_one(attack):
    rows, other = honest(), honest(seed=1)
    other[:3] = rows[:3]
    sent = attacked(attack, rows, knowledge="partial")[0]
    np.testing.assert_array_equal(sent[:3], attacked(attack, other, knowledge="partial")[0][:3])
    np.testing.assert_array_equal(attacked(attack, rows)[0][3:], rows[3:])


@pytest.mark.parametrize("rule", ["flame", "centered_clipping", ["bucketing", "median"], "fltrust"], ids=str)
def test_a_thousand_probes_leave_the_server_as_none_do(rule):
    def prober(view, probes):
        for _ in range(probes):
            view.oracle(view.rng.normal(size=view.own.shape))
        return -view.mean

    models = [small(aggregator=rule, attack=prober, attack_kwargs={"probes": n}, n_rounds=3).learn() for n in (0, 1000)]
    assert np.array_equal(*map(weights, models))


def test_the_oracle_knows_the_rules_state_but_not_the_servers_noise():
    guesses = []

    def spy(view):
        guesses.append(view.oracle(view.own))
        return view.own

    for rule, foreseen in {"centered_clipping": True, "flame": False}.items():
        model = small(aggregator=rule, attack=spy, n_rounds=3).learn()
        assert np.array_equal(guesses[-1], model.last_report.groups[0].update) == foreseen


@pytest.mark.parametrize("attack", ["sign_flip", "constant_action"])
def test_a_late_attack_changes_nothing_before_its_round(attack):
    clean, late = (
        small(aggregator="fedavg"),
        small(aggregator="fedavg", attack=attack, attack_kwargs={"start_round": 2}),
    )
    assert np.array_equal(weights(clean.learn()), weights(late.learn()))
    assert not np.array_equal(weights(clean.learn()), weights(late.learn()))


def test_bursts_attack_in_their_rounds_only():
    _, threat = make_attack("sign_flip", {"start_round": 3, "burst": 2, "pause": 3})
    assert [round_ for round_ in range(12) if threat.is_active(round_)] == [3, 4, 8, 9]


def test_a_hidden_shift_is_shared_and_as_many_honest_deviations_long_as_asked():
    rows = honest(n=30)
    shifts = attacked("hidden_shift", rows, 9, size=1.5)[0][:9] - rows[:9]
    goal = -rows[9:].mean(axis=0) / rows.std(axis=0)
    np.testing.assert_allclose(shifts @ goal, 1.5 * (rows[9:] @ goal).std())
    cancelled = attacked("hidden_shift", rows, 9, size=1.5, noise="cancelled")[0][:9]
    np.testing.assert_allclose(cancelled.mean(axis=0), rows[9:].mean(axis=0) + shifts[0])
    reversed_ = attacked("hidden_reversal", rows, 9, size=1, noise="cancelled")[0]
    np.testing.assert_allclose(reversed_.mean(axis=0), 0, atol=1e-12)


def test_decoys_cancel_and_framers_copy_honest_rows():
    rows = honest()
    plain = attacked("hidden_shift", rows)[0][:3]
    for decoys in ("steady", "spread"):
        sent = attacked("decoy", rows, decoys=decoys)[0][:3]
        np.testing.assert_allclose(sent.sum(axis=0), plain.sum(axis=0))
        assert not np.allclose(sent, plain)
    np.testing.assert_allclose(attacked("frame", rows)[0][:3], rows[3:6] + plain - rows[:3])


def test_blind_drift_never_probes_and_pushes_harder_once_it_gets_through():
    class Counting(Rule):
        calls = 0

        def __call__(self, rows, context):
            Counting.calls += 1
            return rows.mean(axis=0)

    model = small(aggregator=Counting, attack="blind_drift", n_byzantine=4, n_rounds=6).learn()
    assert Counting.calls == 6
    assert model.last_report.groups[0].attack_notes["z"] == 0.5


def test_a_plan_across_groups_spares_the_groups_that_the_vote_does_not_need():
    first, second, third = deal(12, 3)
    options = {"n_agents": 12, "n_groups": 3, "placement": first[:1] + second[:2] + third[:2], "n_rounds": 1}
    model = small(attack="across_groups", **options).learn()
    assert [bool(group.attack_notes) for group in model.last_report.groups] == [False, True, True]


def test_false_reports_reach_the_server_and_move_its_scaling_only_with_a_majority():
    def gain(n_byzantine):
        model = small(attack="false_reports", attack_kwargs={"lie": "high"}, n_byzantine=n_byzantine).learn()
        report = model.last_report.groups[0]
        assert np.array_equal(report.returns.min(axis=1) > 1000, report.attackers)
        return model.broadcast()[0].scaling[1]

    assert np.allclose(gain(2), gain(0), rtol=0.6)
    assert (gain(4) < gain(0) / 100).all()


def test_a_registered_attack_is_found_by_name_and_its_shape_is_checked():
    register_attack("echo", lambda view, gain=1.0: gain * view.own)
    assert np.array_equal(attacked("Echo", honest(), gain=2)[0][:3], 2 * honest()[:3])
    with pytest.raises(ValueError, match="must return shape"):
        attacked(lambda view: np.zeros(2), honest())


@given(st.integers(1, 60), st.data())
def test_groups_are_balanced_and_placements_pick_the_right_number(n, data):
    groups, f = deal(n, data.draw(st.integers(1, n))), data.draw(st.integers(0, n))
    assert sorted(agent for group in groups for agent in group) == list(range(n))
    assert max(map(len, groups)) - min(map(len, groups)) <= 1
    for placement in ("random", "spread", "worst"):
        assert len(set(place(placement, f, groups, 0))) == f


def test_spread_and_worst_placements_of_the_papers_setting():
    groups = deal(30, 5)

    def counts(placement):
        return sorted(len(set(group) & set(place(placement, 9, groups, 0))) for group in groups)

    assert counts("spread") == [1, 2, 2, 2, 2]
    assert counts("worst") == [0, 0, 3, 3, 3]
    assert small(attack="zero", placement=[4, 1]).byzantine == [1, 4]
    assert place("random", 9, groups, 0) != place("random", 9, groups, 1)
