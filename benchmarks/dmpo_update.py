"""A DMPO update at the `fly` preset's sizes, beside a plain PyTorch version of it. `make bench-dmpo`."""

import argparse
import itertools
import statistics
import time
from functools import partial

import torch
from plain_dmpo import PlainDMPO, make_learner, random_batch

from greenroom.core import machine
from greenroom.networks.matmul import linear
from greenroom.runtime import device

INPUTS, ACTIONS = 283, 59


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def matmul_rate(dtype):
    """Operations a second in the best of several large products."""

    def rate(side):
        a, b, bias = (torch.randn(shape, dtype=dtype) for shape in ((side, side), (side, side), (side,)))
        return 2 * side**3 / min(seconds(lambda: linear(a, b, bias)) for _ in range(12))

    return max(map(rate, (512, 1024, 2048)))


def operations(config):
    """In the matrix products of our update, which shares the first layer's work on the observation between samples."""
    policy = sum(a * b for a, b in itertools.pairwise([INPUTS, *config.hidden_sizes, 2 * ACTIONS]))
    critic = sum(a * b for a, b in itertools.pairwise([INPUTS + ACTIONS, *config.critic_sizes, config.num_atoms]))
    shared, first = INPUTS * config.critic_sizes[0], INPUTS * config.hidden_sizes[0]
    targets = policy + shared + config.num_samples * (critic - shared)
    backward = 2 * (policy + critic) - first - (INPUTS + ACTIONS) * config.critic_sizes[0]  # inputs need no gradient
    return 2 * config.batch_size * (targets + policy + critic + backward)


def compare(bfloat16, rounds):
    ours, spec, config = make_learner(INPUTS, ACTIONS, bfloat16)
    plain, count, times = PlainDMPO(spec, config, ours.state_dict()), config.updates_per_round, []
    for _ in range(1 + rounds):
        together, apart = random_batch(spec, config, count), [random_batch(spec, config) for _ in range(count)]
        mine = seconds(partial(ours.update, together))
        times.append((mine / count, statistics.fmean(seconds(partial(plain.update, each)) for each in apart)))
    del times[0]
    ratios = [theirs / mine for mine, theirs in times]
    mine, theirs = map(statistics.median, zip(*times, strict=True))
    peak, done = matmul_rate(torch.bfloat16 if bfloat16 else torch.float32), operations(config) / mine
    print(
        f"{torch.get_num_threads()} threads, {'bfloat16' if bfloat16 else 'float32'}: ours {1e3 * mine:.1f} ms, plain "
        f"{1e3 * theirs:.1f} ms, ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"{done / 1e9:.0f} GFLOP/s, {done / peak:.0%} of the {peak / 1e9:.0f} that a large product reaches",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, machine.usable_cores()}))
    parser.add_argument("--rounds", type=int, default=31)
    arguments = parser.parse_args()
    machine.keep_freed_memory()  # as in a run, and for both
    print(device.fingerprint())
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        for bfloat16 in (False, True)[: 1 + device.has_native_bfloat16(torch.device("cpu"))]:
            compare(bfloat16, arguments.rounds)


if __name__ == "__main__":
    main()
