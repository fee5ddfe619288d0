import numpy as np
import pytest
from helpers import small, weights
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

from sb3_frl import Federated, FedPG, Outcome, geometry
from sb3_frl.aggregators import evidence, make_pipeline
from sb3_frl.aggregators.base import Round
from sb3_frl.aggregators.coalitions import Positions, levelled, positions_of, weights_by_score


def results(rounds, **known):
    pipeline, states = make_pipeline("history"), []
    for number, rows in enumerate(rounds):
        result = pipeline(rows, Round(number=number, members=np.arange(len(rows)), **known), states)
        states = result.states
        yield result


def noise(n_rounds=40, n=30, d=150, seed=0):
    """Nearly all of its variance lies along three directions, as that of policy gradients does."""
    generator = np.random.default_rng(seed)
    strong = generator.normal(size=(n_rounds, n, 3)) @ generator.normal(size=(3, d))
    return 3 * strong + generator.normal(size=(n_rounds, n, d))


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 7, 16, 50, 2100]))
def test_inner_products_match_numpy(n, m, d):
    rows, others = (np.random.default_rng(count).normal(size=(count, d)).astype(np.float32) for count in (n, m))
    np.testing.assert_allclose(geometry.inner_products(rows, others), rows.astype(float) @ others.T, atol=1e-3)
    np.testing.assert_allclose(geometry.inner_products(rows), rows.astype(float) @ rows.T, atol=1e-3)


def test_a_score_leaves_out_a_minority_on_either_side_and_nobody_of_an_even_spread():
    scores = np.array([0, 0, 0, 0, 0, 9.0, 9.0])
    assert weights_by_score(scores).tolist() == weights_by_score(-scores).tolist() == [1, 1, 1, 1, 1, 0, 0]
    assert weights_by_score(np.arange(7.0)).min() == 1


@pytest.mark.parametrize("f", [9, 13])
@pytest.mark.parametrize("steady", [True, False])
def test_a_shift_far_below_the_noise_is_found_if_it_is_steady_and_a_larger_one_if_it_is_shared(f, steady):
    rounds, generator = noise(), np.random.default_rng(1)
    rounds[:, :f] += 0.7 * generator.normal(size=150) if steady else 5 * generator.normal(size=(40, 1, 150))
    found = list(results(rounds))[-1].weights
    assert found[f:].mean() > 0.9
    assert found[:f].max() < 0.1


def test_a_site_that_differs_counts_until_it_is_far_beyond_the_others():
    shift, found = np.random.default_rng(1).normal(size=150), []
    for size in (0.5, 20):
        rounds = noise()
        rounds[:, 0] += size * shift
        found.append(list(results(rounds))[-1].weights[0])
    assert found[0] > 0.25 and found[1] == 0


@pytest.mark.parametrize(("n_long", "counts"), [(3, True), (9, False)])
def test_a_group_with_long_rows_in_every_round_is_left_out_but_a_few_such_agents_are_not(n_long, counts):
    rounds = noise()
    rounds[:, :n_long] *= 3
    found = np.mean([result.weights for result in results(rounds)][20:], axis=0)
    assert found[n_long:].mean() > 0.9
    assert found[:n_long].mean() > 0.6 if counts else found[:n_long].mean() < 0.2


def test_levelled_weights_give_the_median_along_the_widest_direction_and_the_mean_across_it():
    histories = np.array([[-1, 5], [0, -8], [1, 3], [2, 0], [400, 0]]) @ np.eye(2, 5) + 0.01 * np.eye(5)
    mean = levelled(*positions_of(histories @ histories.T), np.ones(5), 9.0) @ histories / 5
    np.testing.assert_allclose(mean[:2], [1, 0], atol=0.05)


@given(st.integers(0, 10**6), st.integers(1, 12))
def test_levelled_weights_keep_their_sum_and_give_the_interpolated_weighted_median(seed, n):
    generator = np.random.default_rng(seed)
    values, given_weights = np.sort(generator.normal(size=n)), generator.random(n) * (np.arange(n) % 4 != 1)
    median = np.interp(given_weights.sum() / 2, given_weights.cumsum() - given_weights / 2, values)
    order = generator.permutation(n)
    found = levelled(Positions(values[None, order], np.ones(1), np.zeros(1)), given_weights[order], 9.0)
    assert found.sum() == pytest.approx(given_weights.sum())
    assert np.average(values[order], weights=found) == pytest.approx(median, abs=1e-4)


def test_positions_are_the_principal_components_that_stand_out():
    generator = np.random.default_rng(0)
    histories = np.eye(20, 22) + generator.choice([-1, 1], (20, 2)) * [4, 2] @ np.eye(2, 22, 20)
    wide, plain = positions_of(histories @ histories.T, np.eye(20))
    components = np.linalg.svd(histories - histories.mean(axis=0))[0][:, :2].T
    np.testing.assert_allclose(np.abs(wide.values) / np.sqrt(20 * wide.variances[:, None]), np.abs(components))
    np.testing.assert_allclose(wide.median, np.median(wide.values, axis=1))
    assert plain.values.shape == (0, 20)


def test_eigen_gives_the_threads_back_even_if_it_fails():
    with threadpool_limits(3, "blas"):
        with pytest.raises(np.linalg.LinAlgError):
            geometry.eigen(np.ones((2, 3)))
        assert {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"} == {3}


def test_two_of_eight_who_pull_steadily_do_not_move_the_result_even_if_they_still_count():
    rounds, shift = np.random.default_rng(0).normal(size=(60, 8, 150)), 0.25 * np.ones(150)
    rounds[:, :2] += shift
    found = list(results(rounds))[30:]
    assert np.mean([result.weights[:2] for result in found]) > 0.5
    assert np.mean([result.update for result in found]) < 0.4 * rounds[30:].mean()


@pytest.mark.parametrize(("earlier_spread", "counts"), [(0, False), (1, True)])
def test_a_fifth_of_the_agents_who_differ_count_if_all_have_differed_before(earlier_spread, counts):
    rounds, shift = noise(140) + 3, np.random.default_rng(1).normal(size=150)
    rounds[:30] += earlier_spread * np.linspace(1, -1, 30)[:, None] * shift
    rounds[30:, :6] += 0.2 * shift
    assert (np.mean([result.weights[:6] for result in list(results(rounds))[110:]]) > 0.6) == counts


def test_a_copy_and_its_victim_count_as_one_and_more_copies_as_none():
    rounds = noise(10)
    rounds[:, 1], rounds[:, 3:8] = rounds[:, 0], rounds[:, 2:3]
    assert list(results(rounds))[-1].weights[:8].tolist() == [0.5, 0.5, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("f", [9, 14])
@pytest.mark.parametrize("size", [0.3, 1e3])
def test_pure_noise_does_not_make_honest_rows_of_few_dimensions_look_like_copies(f, size):
    generator = np.random.default_rng(0)
    rounds = generator.normal(size=(15, 30, 2)) @ generator.normal(size=(2, 400))
    rounds += 0.05 * generator.normal(size=rounds.shape)
    rounds[:, :f] = size * generator.normal(size=(15, f, 400))
    found = list(results(rounds))[-1].weights
    assert found[f:].mean() > 0.7
    assert size < 1 or not found[:f].any()


def test_agents_that_only_send_zeros_do_not_make_the_others_look_like_a_coalition():
    rounds = (noise(30) + 2) * (np.random.default_rng(1).random((30, 30, 1)) < 0.25)
    rounds[:, :12] = 0
    assert list(results(rounds, momentum=0.4))[-1].weights[12:].mean() > 0.85


def test_the_step_is_full_for_a_clear_signal_and_short_for_noise_or_in_the_first_rounds():
    steps = [[result.step for result in results(noise(20) + signal)][10:] for signal in (0, 3)]
    assert 0.5 <= np.median(steps[0]) < 0.6 and min(steps[1]) == 1
    first = [result.step for result in results(noise(5) + 9, momentum=0.4, are_gradients=True)]
    assert first == [0.02] * 4 + [1]


@pytest.mark.parametrize("cls", [FedPG, Federated])
def test_the_server_takes_the_share_of_a_step_that_a_rule_asks_for(cls):
    def moved(step):
        def rule(rows):
            return Outcome(np.ones(rows.shape[1]), step=step)

        options = {} if cls is FedPG else {"algorithm": "A2C", "local_steps": 5}
        model = cls("MlpPolicy", "CartPole-v1", **options, aggregator=rule, n_agents=1, n_rounds=1, n_workers=1)
        return weights(model) - weights(model.learn())

    np.testing.assert_allclose(moved(0.25), moved(1) / 4, atol=1e-6)
    with pytest.raises(ValueError, match="step must be a number from 0 to 1"):
        moved(2)


def test_pairs_of_decoys_do_not_hide_the_shift():
    rounds, generator = noise(), np.random.default_rng(1)
    decoys = generator.normal(size=(6, 150))
    rounds[:, :12] += 0.5 * generator.normal(size=150) + np.concatenate([decoys, -decoys])
    assert list(results(rounds))[-1].weights[:12].max() < 0.1


def test_without_attackers_it_is_nearly_as_precise_as_the_mean():
    rounds = noise()
    error = np.square([result.update for result in results(rounds)][10:]).mean()
    assert error < 1.35 * np.square(rounds[10:].mean(axis=1)).mean()


def test_committees_find_attackers_who_are_neighbours(monkeypatch):
    monkeypatch.setattr(evidence, "COMMITTEE", 40)
    rounds = noise(25, n=118)
    rounds[:, :30] += np.random.default_rng(1).normal(size=150)
    last = list(results(rounds))[-1]
    assert last.states[0]["products"].shape == (118, 40)
    assert last.weights[:30].max() < 0.1 < 0.9 < last.weights[30:].mean()


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.integers(1, 12), st.sampled_from([1, 3, 40]))
def test_no_minority_takes_the_result_further_than_the_bound(seed, n, d):
    generator, f = np.random.default_rng(seed), (n - 1) // 2
    rounds = (generator.normal(size=(8, n, d)) + 50) * 10.0 ** generator.integers(-9, 9, (8, 1, 1))
    rounds[:, :f] *= generator.choice([0, -1, 1.01, 1e3, 1e100], (8, 1, 1))
    for honest, result in zip(rounds[:, f:], results(rounds), strict=True):
        diagonal = np.linalg.norm(np.ptp(honest, axis=0))
        assert np.linalg.norm(result.update - honest.mean(axis=0)) <= 4.001 * diagonal


@pytest.mark.parametrize("name", ["products", "scores"])
def test_a_state_of_the_wrong_shape_raises_and_is_not_written_beyond_its_end(name):
    rounds = noise(2)
    (state,) = next(results(rounds)).states
    with pytest.raises(IndexError):
        make_pipeline("history")(rounds[1], Round(number=1), [state | {name: state[name][:, :5].copy()}])


def test_momentum_starts_as_a_mean_and_then_follows_beta():
    rounds = [np.full((5, 2), value) for value in (4.0, 8.0, 16.0)]
    assert [result.update[0] for result in results(rounds, momentum=0.5)] == [4, 6, 11]


def test_with_rare_rewards_it_waits_and_then_uses_what_the_median_would_drop():
    rounds = np.zeros((12, 20, 30))
    for number, rows in enumerate(rounds):
        rows[number % 5 :: 5] = 1 + np.random.default_rng(number).normal(size=(4, 30))
    found = list(results(rounds, momentum=0.4, are_gradients=True))
    assert not any(result.weights.any() for result in found[:4])
    assert all(result.update.mean() > 0.05 for result in found[5:])


def test_an_agent_stays_left_out_across_rounds_in_which_it_is_screened():
    rounds = noise()
    rounds[:, 3:10] += 2
    rounds[30:39, 3], rounds[35:, 0] = np.nan, np.nan
    rounds[39, 3] -= 2
    last = list(results(rounds))[-1]
    assert last.weights[3] < 0.05 and last.weights[0] == 0
    assert last.weights.sum() > 20


def test_gradients_are_shortened_along_the_directions_of_disagreement_only():
    rounds = np.random.default_rng(0).normal(size=(15, 30, 2, 40)) + 20
    rounds[:, :, 0] += 30 * np.random.default_rng(1).normal(size=(15, 30, 1))
    rounds = rounds.reshape(15, 30, 80)
    plain, whitened = (list(results(rounds, are_gradients=flag))[-1].update for flag in (False, True))
    assert whitened[:40].mean() < 0.3 * plain[:40].mean()
    assert whitened[40:].mean() > 0.7 * plain[40:].mean()


@pytest.mark.parametrize("options", [{"attack": "adaptive"}, {"attack": "false_reports", "participation": 0.7}])
def test_training_goes_on_from_a_file_as_it_would_have(options, tmp_path):
    model = small(aggregator="history", n_rounds=6, **options).learn()
    model.save(tmp_path / "model")
    loaded = FedPG.load(tmp_path / "model", n_workers=1)
    assert not model.agent_momentum.last
    assert np.array_equal(*(weights(each.learn(reset_num_timesteps=False)) for each in (model, loaded)))
