"""One of torchrun's ranks: `rank_driver.py FOLDER DEVICE`. It runs the folder's jobs, and saves their results there.

A job has the arguments of `load` as "load", and may have more for `stream_tokens` as "generate".
"""

import json
import os
import sys
import time
from pathlib import Path

import torch

import wootz
from wootz.check import collectives
from wootz.check.tensors import FLOATS, assert_same_bits, randn
from wootz.graphs import capture
from wootz.ranks import launch
from wootz.ranks.local import LocalRanks

TOKENS = [(7 * i * i + 3) % 256 for i in range(90)]


def run(load, generate=None, **more):
    model, generate = wootz.load(**load, **more), generate or {}
    tokens = [token % model.config.vocabulary for token in TOKENS]
    logits = model.logits(tokens, adapter=generate.get("adapter"))
    new = list(model.stream_tokens([tokens[:5], tokens[5:40]], 6, **generate))
    return {"logits": logits.cpu(), "tokens": new, "bytes": model.network.nbytes}


def check_sums(peers):
    """Of every size. Two parts have the same sum in any order, and small integers too."""
    ranks, small = LocalRanks([peers]), 1 if peers.ranks == 2 else 0

    def parts(*shape, dtype=torch.bfloat16):
        values = randn(peers.ranks, *shape, dtype=dtype)
        return values if small else (4 * values).round()

    for tokens in (0, 3, 700):
        for dtype in FLOATS:
            collectives.check_sum(ranks, parts(tokens, 7168, dtype=dtype))
        collectives.check_finish(ranks, parts(tokens, 7168), quantizer=wootz.Quantizer("fp8-block"))
        if small:
            collectives.check_linear(ranks, None, tokens, 7168, 128)
    own = parts(700, 7168)
    assert_same_bits(wootz.all_reduce(own[peers.rank, 0]), collectives.ordered_sum(own[:, 0]))
    for tokens in (3, 700) if peers.device.type == "cuda" else ():
        x = torch.zeros_like(own[0, :tokens])
        replay = capture(lambda x=x: wootz.all_reduce(x, peers, out=x), peers.device)
        x.copy_(own[peers.rank, :tokens])
        replay()
        assert_same_bits(x, collectives.ordered_sum(own[:, :tokens]))


def lose_a_rank(device, tokens):
    """The last rank stays away. Gives the others' error, and how long it took."""
    peers, x = wootz.Peers(device=device, timeout=3), randn(tokens, 7168)
    wootz.all_reduce(x, peers)
    peers.wait()
    start, outcome = time.monotonic(), None
    if peers.rank < peers.ranks - 1:
        try:
            if device.type == "cuda":
                capture(lambda: wootz.all_reduce(x, peers), device)()
            else:
                wootz.all_reduce(x, peers)
            peers.wait()
        except RuntimeError as error:
            outcome = str(error), time.monotonic() - start
    torch.distributed.barrier()
    return outcome


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with launch.joined(sys.argv[2]) as device:
        peers = wootz.Peers(device=device)
        jobs = json.loads((folder / "jobs").read_text())
        results = {name: run(**job, peers=peers) for name, job in jobs.items()}
        torch.manual_seed(0)
        with device:
            check_sums(peers)
            sizes = (3, 700) if device.type == "cuda" else (3,)
            results |= {"unmapped": peers.unmapped, "lost": [lose_a_rank(device, tokens) for tokens in sizes]}
        torch.save(results, folder / os.environ["RANK"])
