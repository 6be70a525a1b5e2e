"""The speed benchmark's bookkeeping. Nothing here is timed."""

import json
import math
import runpy
from dataclasses import replace
from types import SimpleNamespace

import pytest
from harness import ROOT

from onefile_rl.speed import peers as speed
from onefile_rl.speed import races, to_score, worker
from onefile_rl.speed.cases import CASES, script_of


def test_a_row_is_against_the_fastest_peer_by_its_median():
    ours, lucky_once, steady = [(90, 5), (100, 7), (500, 6)], [(10, 1), (20, 1), (400, 1)], [(50, 2), (40, 3), (60, 2)]
    assert speed.row("x", ours, {"A": lucky_once, "B": steady}, 400) == ["x", "B", 100, 50, 2, 400, 0.25, 7, 3]
    assert speed.row("x", ours, {}, None) == ["x", None, 100, None, None, None, None, 7, None]


def test_a_peer_far_behind_gets_no_more_turns():
    peers = {"ahead": [(90, 1)], "close": [(10, 1), (61, 1)], "far": [(59, 9)]}
    assert (list(speed.contenders(peers)), speed.contenders({})) == (["ahead", "close"], {})


def test_every_script_has_a_case():
    assert set(map(script_of, CASES)) == {path.stem for path in (ROOT / "algos").glob("*.py")}


@pytest.mark.parametrize("name", CASES)
def test_a_case_has_settings_that_its_script_takes(name):
    args = runpy.run_path(str(ROOT / "algos" / f"{script_of(name)}.py"))["validated"](CASES[name].settings)
    assert getattr(args, "learning_starts", 0) <= CASES[name].warm_up < CASES[name].steps


def test_both_sides_of_dqn_are_counted_at_what_the_layers_need(capsys):
    worker.main("dqn_cartpole, 64x64", "Stable-Baselines3", "1", "cpu", "count")
    forward, first_layer = 2 * (4 * 64 + 64 * 64 + 64 * 2), 2 * 4 * 64
    update = 128 * (4 * forward - first_layer)  # two passes forward, and one back that costs two
    assert list(map(float, capsys.readouterr().out.split())) == pytest.approx([forward + update / 10] * 2)


def test_time_to_a_score_is_against_the_best_peer_and_counts_a_run_that_never_gets_there():
    times = {"dqn_cartpole": [10, math.inf, 20], "SBX": [5, math.inf, math.inf], "Stable-Baselines3": [50, 60, 70]}
    assert [row[2:] for row in to_score.rows("CartPole-v1", times, 99)] == [
        ["dqn_cartpole", "10, over 99, 20", "20", 3],
        ["SBX", "5, over 99, over 99", "over 99", None],
        ["Stable-Baselines3", "50, 60, 70", "60", None],
    ]


@pytest.mark.parametrize(
    ("ours", "peers", "sooner"), [(20, [math.inf], "over 4.9"), (math.inf, [50], None), (20, [], None)]
)
def test_a_peer_out_of_time_gives_only_a_lower_bound(ours, peers, sooner):
    assert to_score.times_sooner(ours, peers, 99) == sooner


def test_a_race_is_given_up_at_its_limit_and_evaluating_does_not_count(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(races, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    judge = races.Judge("CartPole-v1", score=501, limit=10)

    def slow_policy(observations):
        clock[0] += 1
        return [0]

    judge.evaluate(slow_policy)
    clock[0] += 9
    judge.evaluate(slow_policy)
    assert clock[0] > 100 and 8 <= judge.best <= 11
    clock[0] += 2
    with pytest.raises(races.OutOfTime):
        judge.evaluate(slow_policy)


@pytest.mark.parametrize(
    ("runner", "score", "reached"),
    [("dqn_cartpole", 8, True), ("Stable-Baselines3", 8, True), ("Stable-Baselines3", 501, False)],
)
def test_a_race_ends_at_the_first_evaluation_with_the_score(runner, score, reached, monkeypatch, capsys):
    race = replace(races.RACES["CartPole-v1"], score=score, eval_every=100, steps=200)
    monkeypatch.setitem(races.RACES, "CartPole-v1", race)
    races.main("CartPole-v1", runner, "1", "600")
    outcome = json.loads(capsys.readouterr().out)
    assert outcome["reached"] is reached and outcome["evaluating"] > 0


def test_a_race_times_the_compiled_script(monkeypatch, capsys):
    graphs, race = [], replace(races.RACES["CartPole-v1"], score=8, eval_every=2_100)
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graphs.append(1) or graph)
    monkeypatch.setitem(races.RACES, "CartPole-v1", race)
    races.main("CartPole-v1", "dqn_cartpole", "1", "600")
    assert graphs and "uncompiled" not in capsys.readouterr().err
