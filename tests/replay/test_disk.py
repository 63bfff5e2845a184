"""Replay on disk, with rows that identify themselves."""

import copy
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from dm_env import specs
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same

import greenroom as gr
from greenroom.core.rows import Rows
from greenroom.core.specs import FrameStack, environment_spec
from greenroom.replay import DiskOptions, RateLimiter, ReplayDesign, Uniform, Windows
from greenroom.replay.base import Draw

SPEC = environment_spec(
    {"tick": specs.Array((2,), np.int64), "screen": FrameStack((3, 8, 8), np.uint8, 0, 255)}, specs.DiscreteArray(999)
)
SLIDING = Windows(steps=8, period=2, slides=True)


def build(folder="buffer", windows=SLIDING, capacity=10_000, spec=SPEC, file_steps=20, min_size=1, **options):
    limiter = RateLimiter(min_size=min_size, samples_per_insert=1, batch_size=1)
    disk = folder and DiskOptions(folder=Path(folder), file_steps=file_steps, **options)
    return ReplayDesign(
        spec=spec, capacity=capacity, windows=windows, selector=Uniform(), limiter=limiter, disk=disk
    ).build(0)


def row(episode, t, last, stream=0):
    screen = np.array([np.full((8, 8), max(0, t + 1 - age) % 256, np.uint8) for age in (2, 1, 0)])
    flags = np.array([t == 0]), np.array([last])
    return Rows(
        np.array([stream]),
        {"screen": screen[None], "tick": np.array([[episode, t]])},
        np.array([t / 2]),
        np.ones(1),
        *flags,
    )


def play(replays, lengths, start=0, states=False):
    """Episodes in streams of their own, side by side."""
    for t in range(max(lengths) + 1):
        for episode, length in enumerate(lengths, start):
            for replay in replays if t <= length else ():
                extras = {"state": np.array([[episode, t]], np.float32)} if states else {}
                replay.add(row(episode, t, t == length, episode), np.array([t + 1]), extras)


def everything(replay, ids):
    batch = replay.read(Draw(np.array(ids), None))
    order = np.lexsort(batch.observation["tick"][:, replay.windows.lead].T)
    return gr.core.nest.apply(lambda column: column[order], batch.columns())


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(1, 150), min_size=1, max_size=3),
    windows=st.sampled_from(
        [Windows(steps=3, observed=(0, 3)), Windows(steps=6, period=3, lead=4), Windows(steps=5, period=5)]
    ),
)
def test_disk_holds_exactly_the_windows_that_memory_does(lengths, windows):
    with tempfile.TemporaryDirectory() as folder:
        memory, disk = build(None, windows), build(folder, windows)
        play([memory, disk], lengths, states=bool(windows.period))
        disk.flush()
        assert (disk.size, disk.num_items, disk.limiter.inserts) == (memory.size, memory.num_items, memory.num_items)
        assert_same(
            everything(build(folder, windows), range(disk.num_items)), everything(memory, memory._index.item_ids())
        )


def test_sliding_windows_are_whole_know_their_positions_and_see_every_step_alike():
    play([replay := build()], lengths := [3, 8, 200])
    replay.flush()
    batch = replay.read(Draw(np.arange(replay.num_items * 8), None))
    episode, t = batch.observation["tick"].transpose(2, 0, 1)
    assert (batch.extras["position"] == t).all()
    assert (batch.previous_action == t[:, 0]).all()
    assert (batch.observation["screen"][:, :, 0, 0, 0] == np.maximum(t - 1, 0)).all()
    assert (batch.valid.sum(1) - 1 == np.array([3, 8, 8])[episode[:, 0]]).all()
    seen = Counter(zip(episode[:, 1:][batch.valid[:, 1:]].tolist(), t[:, 1:][batch.valid[:, 1:]].tolist(), strict=True))
    assert len(seen) == sum(lengths)
    assert seen[0, 1] == seen[1, 8] == 64
    assert 36 <= seen[2, 200] == min(seen.values()) <= max(seen.values()) < 2 * 64


def test_the_oldest_files_go_and_demonstrations_stay():
    replay = build(capacity=60)
    shown = [("shown", Rows.concatenate([row(99, t, t == 5) for t in range(6)]), np.zeros(6, np.int64))]
    for _ in range(2):
        replay.set_demonstrations(shown, 5)
    for episode in range(20):
        play([replay], [10], episode)
    assert set(replay.sample(500)[1].observation["tick"][:, 0, 0]) == {99, *range(14, 20)}
    assert replay.size == 65
    assert (gr.delete_replay("buffer"), build().size, gr.delete_replay("buffer", protected=True)) == (6, 5, 1)


@pytest.mark.parametrize("harm", ["deleted", "cut short", "records", "images", "emptied"])
def test_a_file_that_is_gone_or_damaged_is_passed_over(harm, caplog):
    play([replay := build()], [20, 21])
    Path("buffer/fifo/.half.trajectories.partial").write_bytes(b"half")
    path = min(Path("buffer/fifo").glob("[!.]*"))
    data, file = bytearray(path.read_bytes()), replay._catalog.open(f"fifo/{path.name}")
    at = {"records": len(data) - 30, "images": file.frames_at}.get(harm, 0)
    data[at : at + 20] = b"\xff" * 20 if at else data[:20]
    path.write_bytes({"cut short": data[:-1], "emptied": b""}.get(harm, data))
    if harm == "deleted":
        path.unlink()
    for each in (build(), replay) if harm in ("deleted", "images") else (build(),):
        assert set(each.sample(50)[1].observation["tick"][:, 0, 0]) == {1}
    assert ("is damaged" in caplog.text) == (harm != "deleted")


def test_another_tasks_files_are_refused_and_kept():
    play([build()], [30])
    with pytest.raises(gr.InputError, match="another task"):
        build(spec=environment_spec(SPEC.observations, specs.DiscreteArray(4)), capacity=1)
    assert list(Path("buffer/fifo").iterdir())


def test_a_foreign_file_stops_its_collector_but_not_a_learner_at_work(caplog, monkeypatch):
    monkeypatch.setattr("greenroom.replay.disk.replay._RESCAN_SECONDS", 0)
    other = environment_spec(SPEC.observations, specs.DiscreteArray(4))
    learner, early = build(), build(spec=other, writes_only=True)
    play([learner], [30])
    play([early], [30], 7)
    assert set(learner.sample(20)[1].observation["tick"][:, 0, 0]) == {0}
    assert "goes on without it" in caplog.text
    with pytest.raises(gr.InputError, match="another task"):
        build(spec=other, writes_only=True)


def test_steps_earn_nothing_until_those_of_warm_up_can_be_sampled():
    replay = build(min_size=15, file_steps=1000)
    replay.limiter.join("main")
    play([replay], [3, 9, 20])
    assert (replay.size, replay.limiter.batches_due("main", 1)) == (32, 1)
    play([replay], [4], 3)
    assert (replay.size, replay.limiter.batches_due("main", 1)) == (36, 5)


def test_a_saved_state_carries_on_its_open_episodes():
    original = build()
    for t in range(70):
        original.add(row(0, t, False), np.array([t + 1]), {})
    shutil.copytree("buffer", "copy")
    (twin := build("copy")).load_state_dict(copy.deepcopy(original.state_dict()))
    for replay in (original, twin):
        replay.add(row(0, 70, True), np.array([0]), {})
        replay.flush()
    assert twin.size == 70
    assert_same(original.sample(40)[1].columns(), twin.sample(40)[1].columns())
