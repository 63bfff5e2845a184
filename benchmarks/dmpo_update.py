"""A DMPO update at the `fly` preset's sizes, beside a plain PyTorch version of it. `make bench-dmpo`."""

import argparse
import functools
import itertools
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from plain_dmpo import PlainDMPO, make_learner, random_batch

from greenroom.core import machine
from greenroom.networks.matmul import bulk_linear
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
        return 2 * side**3 / min(seconds(lambda: bulk_linear(a, b, bias)) for _ in range(12))

    return max(map(rate, (512, 1024, 2048)))


def operations(config):
    """In the matrix products of our update, which shares the first layer's work on the observation between samples."""
    policy = sum(a * b for a, b in itertools.pairwise([INPUTS, *config.hidden_sizes, 2 * ACTIONS]))
    critic = sum(a * b for a, b in itertools.pairwise([INPUTS + ACTIONS, *config.critic_sizes, config.num_atoms]))
    shared, first = INPUTS * config.critic_sizes[0], INPUTS * config.hidden_sizes[0]
    targets = policy + shared + config.num_samples * (critic - shared)
    backward = 2 * (policy + critic) - first - (INPUTS + ACTIONS) * config.critic_sizes[0]  # inputs need no gradient
    return 2 * config.batch_size * (targets + policy + critic + backward)


@functools.cache
def contestant(plain, bfloat16, compile=False):
    ours, spec, config = make_learner(INPUTS, ACTIONS, bfloat16, compile=compile)
    return PlainDMPO(spec, config, ours.state_dict()) if plain else ours, spec, config


def time_round(plain, threads, bfloat16=False, compile=False):
    """Seconds an update. Ours takes a round's batches in one call, as it does in a run."""
    torch.set_num_threads(threads)
    learner, spec, config = contestant(plain, bfloat16, compile)
    count = config.updates_per_round
    batches = [random_batch(spec, config) for _ in range(count)] if plain else [random_batch(spec, config, count)]
    time.sleep(0.05)  # until the other process's threads have stopped spinning
    return sum(seconds(functools.partial(learner.update, batch)) for batch in batches) / count


def compare(untuned, threads, bfloat16, rounds, compile):
    times = [
        (
            time_round(False, threads, bfloat16, compile),
            untuned.submit(time_round, True, threads).result(),
            time_round(True, threads),
        )
        for _ in range(1 + rounds)
    ][1:]
    mine, peak = (
        statistics.median(each[0] for each in times),
        matmul_rate(torch.bfloat16 if bfloat16 else torch.float32),
    )
    done = operations(contestant(False, bfloat16)[2]) / mine
    print(
        f"{threads} threads, {'bfloat16' if bfloat16 else 'float32'}: {1e3 * mine:.1f} ms, {done / 1e9:.0f} GFLOP/s, "
        f"{done / peak:.0%} of the {peak / 1e9:.0f} that a large product reaches"
    )
    for column, name in [(1, "plain"), (2, "plain, with our allocator settings")]:
        theirs, ratios = [each[column] for each in times], [each[column] / each[0] for each in times]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"  {name}: {1e3 * statistics.median(theirs):.1f} ms, ratio {spread}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, machine.usable_cores()}))
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--compile", action="store_true", help="ours, in its fastest precision alone")
    arguments = parser.parse_args()
    machine.keep_freed_memory()  # as a run does. It holds for the whole process, so the plain version gets another
    print(device.fingerprint())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as untuned:
        for threads in arguments.threads:
            precisions = (False, True)[: 1 + device.has_fast_bfloat16(torch.device("cpu"))]
            for bfloat16 in precisions[-1:] if arguments.compile else precisions:
                compare(untuned, threads, bfloat16, arguments.rounds, arguments.compile)


if __name__ == "__main__":
    main()
