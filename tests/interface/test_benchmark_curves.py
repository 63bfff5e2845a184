"""The learning benchmarks' curve files, and the figures that are drawn from them."""

import importlib
from pathlib import Path

import pytest
from support import TESTS, column, train

BENCHMARKS = TESTS.parent / "benchmarks"


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def test_a_seed_replaces_its_own_rows_and_another_command_replaces_all(benchmark_module):
    curve_files, path = benchmark_module("curve_files"), Path("curve.csv")
    train(eval_every=50, eval_episodes=1)
    returns = column("run", "evaluator", "return_mean")
    for seed in (1, 0, 1):
        curve_files.keep(path, "first", seed, "run")
    kept = [(row["seed"], float(row["return"])) for row in curve_files.read_rows(path)]
    assert kept == [(seed, each) for seed in "01" for each in returns]

    curve_files.keep(path, "second", 2, "run")
    assert {row["seed"] for row in curve_files.read_rows(path)} == {"2"}


def test_each_of_several_tasks_has_its_own_curve(benchmark_module):
    curve_files, path = benchmark_module("curve_files"), Path("curve.csv")
    train(["CartPole-v0", "CartPole-v1"], eval_every=50, eval_episodes=2)
    curve_files.keep(path, "both", 0, "run")
    for task in ("CartPole-v0", "CartPole-v1"):
        kept = [float(row["return"]) for row in curve_files.read_rows(path) if row["task"] == task]
        assert kept == column("run", "evaluator", f"{task}/return_mean")


def test_the_manuals_figures_are_drawn_from_the_kept_curves(benchmark_module, tmp_path):
    benchmark_module("figures").main(tmp_path)
    drawn = {path.name for path in tmp_path.glob("*.png")}
    assert drawn == {path.name for path in (TESTS.parent / "docs").glob("*-curves.png")} != set()
