"""Stores each step once, and samples windows of consecutive steps."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import lz4.block
import numpy as np

from greenroom.core import machine, nest
from greenroom.core.errors import InputError
from greenroom.core.rows import Batch, Extras, Rows
from greenroom.core.specs import EnvironmentSpec
from greenroom.replay.blocks import EXTRA, Block, Encoder, require_same_columns
from greenroom.replay.index import BYTES_PER_SLOT, RowIndex, slots_for
from greenroom.replay.layout import STATE, Windows
from greenroom.replay.limiter import RateLimiter
from greenroom.replay.selectors import Selector
from greenroom.replay.storage import MemoryStorage

_SCALAR_BYTES = 17  # action, reward, discount and last
_MAX_CAPACITY = 2**30 - 1  # links between rows are 32-bit


class Draw(NamedTuple):
    """The items chosen for a sample. Reading them needs no randomness, so another thread can do it."""

    ids: np.ndarray  # [B]
    probability: np.ndarray | None  # [B]

    def probability32(self) -> np.ndarray | None:
        return None if self.probability is None else self.probability.astype(np.float32)


class Replay:
    """Keeps the newest `capacity` steps. A queue keeps whatever it has not handed out, and only expects that many."""

    def __init__(
        self,
        spec: EnvironmentSpec,
        *,
        capacity: int,
        windows: Windows,
        selector: Selector,
        limiter: RateLimiter,
        seed: int,
        peers: int = 1,
    ) -> None:
        """`peers` counts the replays like this one, itself included, that must fit in memory together."""
        self.capacity, self._peers = capacity, peers
        self.limiter = limiter
        self.windows = windows
        self.is_queue = selector.consumes
        self._selector = selector
        self._rng = np.random.default_rng(seed)
        self._arrange = nest.builder(spec.observations)
        self._encoder = encoder = Encoder(spec, windows)
        self._codecs, self._dtypes = encoder.codecs, encoder.dtypes
        self._index_bytes = slots_for(capacity) * (BYTES_PER_SLOT + selector.bytes_per_slot)
        plain = [name for name in encoder.leaves if name not in self._codecs]
        plain_bytes = sum(np.empty(encoder.leaves[name].shape, self._dtypes[name]).nbytes for name in plain)
        self._require_room(_SCALAR_BYTES + plain_bytes, held=0)
        self._index = RowIndex(
            capacity=capacity,
            window=windows.steps + 1,
            history=encoder.history,
            period=windows.period,
            grows=self.is_queue,
        )
        self._storage: MemoryStorage | None = None  # laid out for the first rows, whose extras tell the rest
        self._next_room_check = 1
        selector.attach(self._index)

    @property
    def size(self) -> int:
        """Steps held."""
        return self._index.steps

    @property
    def num_items(self) -> int:
        return self._index.items

    @property
    def has_legal_moves(self) -> bool:
        return self._storage is not None and "legal" in self._storage.names

    @property
    def nbytes(self) -> int:
        return self._index_bytes + (self._storage.nbytes if self._storage else 0)

    def _require_room(self, row_bytes: float, held: int) -> None:
        needed, free = self._index_bytes + row_bytes * self.capacity, held + machine.free_memory_bytes() / self._peers
        if needed > free or self.capacity > _MAX_CAPACITY:
            each = f" for each of {self._peers}" * (self._peers > 1)
            fits = min(int(0.8 * self.capacity * free / needed), _MAX_CAPACITY)
            raise InputError(
                f"A replay of {self.capacity:,} steps needs about {needed / 1e9:,.1f} GB of memory, and "
                f"{free / 1e9:,.1f} GB is free{each}. Lower max_replay_size to {fits:,} or less."
            )

    def add(self, rows: Rows, action: np.ndarray, extras: Extras) -> None:
        """Stores rows with the actions taken from them. A first row cuts its stream's unfinished episode."""
        self.insert(self._encoder.encode(rows, action, extras))

    def insert(self, block: Block) -> None:
        if self._storage and self._next_room_check <= self._storage.rows < self.capacity:
            # Only real frames show how well they compress, so the estimate is renewed as replay doubles.
            self._require_room(self._storage.nbytes / self._storage.rows, held=self.nbytes)
            self._next_room_check = 2 * self._storage.rows
        if self._storage is None:
            self._storage = MemoryStorage.like(block.columns, block.frame_bytes, self.capacity)
        require_same_columns(block.names, self._storage.names)
        published, withdrawn = self._index.append(block.stream, block.first, block.columns["last"])
        self._storage.append(block.columns, block.frames)
        self._selector.refresh(published + withdrawn)
        self._storage.release(self._index.oldest)
        self.limiter.record_insert(steps=block.steps, items=len(published))

    def cut(self, streams: range | None = None) -> None:
        """Ends the unfinished episodes of streams that will not go on, by default all, as truncations."""
        published = self._index.cut(streams)
        self._encoder.continue_from(self._index.open_steps())
        self._selector.refresh(published)
        self.limiter.record_insert(steps=0, items=len(published))

    def draw(self, count: int) -> Draw:
        if not self._index.items:
            raise LookupError("Replay holds no complete window yet.")
        return Draw(*self._selector.draw(count, self._rng))

    def sample(self, count: int, *, packed: bool = False) -> tuple[np.ndarray, Batch]:
        draw = self.draw(count)
        return draw.ids, self.read(draw, packed=packed)

    def read(self, draw: Draw, *, packed: bool = False, windows: Windows | None = None) -> Batch:
        """The windows of a draw, with nothing added since. With `packed`, images may come as `PackedImages`.

        A learner that shares this replay may ask for `windows` of fewer steps.
        """
        assert self._storage is not None
        windows = windows or self.windows
        observed = slice(None) if windows.observed is None else list(windows.observed)
        rows, lead = self._index.windows(draw.ids)[:, : windows.steps + 1], windows.lead  # [B, T]
        valid = np.ones((len(rows), lead + rows.shape[1]), bool)
        valid[:, lead + 1 :] = rows[:, 1:] != rows[:, :-1]
        if lead:
            before = self._index.preceding(draw.ids, lead)
            valid[:, :lead] = before[:, :-1] != before[:, 1:]
            rows = np.concatenate([before[:, :-1], rows], axis=1)
        records = self._storage.gather(rows)
        histories = self._index.preceding(rows[:, observed], self._encoder.stacked) if self._codecs else rows
        observation: list[Any] = []
        for name in self._dtypes:
            if name in self._codecs:
                images = self._codecs[name].pack(histories, partial(self._storage.frames, name))
                observation.append(images if packed else images.unpack())
            else:
                observation.append(records[name][:, observed].copy())
        names = [name for name in self._storage.names if name not in self._dtypes and name != STATE]
        columns = {name: records[name].copy() for name in names}
        return Batch(
            observation=self._arrange(observation),
            action=columns["action"],
            reward=columns["reward"],
            discount=columns["discount"],
            last=columns["last"],
            valid=valid,
            legal=columns.get("legal"),
            extras={name[len(EXTRA) :]: value for name, value in columns.items() if name.startswith(EXTRA)},
            probability=draw.probability32(),
            **self._context(rows[:, 0]) if self.windows.period else {},
        )

    def _context(self, heads: np.ndarray) -> dict[str, np.ndarray]:
        """What the policy knew just before each sequence's first real row."""
        assert self._storage is not None
        before = self._index.preceding(heads, 1)[:, 0]
        context = {"previous_action": self._storage.gather(before)["action"].copy()}
        context["previous_action"][before == heads] = 0
        if STATE in self._storage.names:
            unique, position = np.unique(heads, return_inverse=True)
            joined = b"".join(map(lz4.block.decompress, self._storage.frames(STATE, unique)))
            context["state"] = np.frombuffer(joined, np.float32).reshape(len(unique), -1)[position]
        return context

    def update_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        self._selector.update(ids, priorities)

    def metrics(self) -> dict[str, Any]:
        limiter = self.limiter
        counts = {"replay_size": self.size, "replay_bytes": self.nbytes}
        counts |= {"inserts": limiter.inserts, "samples": limiter.samples}
        ratio = {"samples_per_insert": limiter.samples / max(1, limiter.earning_inserts)}
        return counts | ({} if self.is_queue else ratio)

    def _design(self) -> dict[str, Any]:
        """What saved items and priorities depend on."""
        windows = dataclasses.replace(self.windows, observed=None)
        return {"windows": vars(windows), "history": self._index.history, "priority_exponent": self._selector.exponent}

    def state_dict(self) -> dict[str, Any]:
        """Refers to sealed chunks without copying them: another replay that loads this shares them."""
        return {
            "design": self._design(),
            "storage": self._storage.state_dict() if self._storage else None,
            "index": self._index.state_dict(),
            "selector": self._selector.state_dict(),
            "limiter": self.limiter.state_dict(),
            "rng": self._rng.bit_generator.state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["design"] != self._design():
            raise InputError(f"The saved replay has {state['design']}, but this one has {self._design()}.")
        self._storage = MemoryStorage.from_state_dict(state["storage"]) if state["storage"] else None
        self._index.load_state_dict(state["index"])
        self._selector.load_state_dict(state["selector"])
        self.limiter.load_state_dict(state["limiter"])
        self._rng.bit_generator.state = state["rng"]
        self._encoder.continue_from(self._index.open_steps())
