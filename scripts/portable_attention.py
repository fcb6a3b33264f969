"""Times the attention kernels of cards without `wgmma`, on an H100: decoding beside the limit, and prefill beside
torch's FlashAttention 2."""

import argparse

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import wootz
from wootz.bench import attention, driver
from wootz.bench.case import random, time_us

LARGE_BYTES = 100e6


def flash_attention_us(requests: int, length: int) -> float:
    """Over keys that are not paged, which only favours it."""
    q, k, v = (
        random(requests, length, heads, attention.DIM).transpose(1, 2)
        for heads in (attention.HEADS, attention.KV_HEADS, attention.KV_HEADS)
    )
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return time_us(
            lambda i: torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", default=["gqa_prefill ", "gqa_decode", "mla_decode.* h16"], metavar="REGEX"
    )
    parser.add_argument("--disable", nargs="*", default=[], metavar="FEATURE", help="besides wgmma")
    parser.add_argument("--shared-memory", type=int, default=0, metavar="KIB", help="(default: the card's)")
    args = parser.parse_args()
    with wootz.settings(disable=["wgmma", *args.disable], max_shared_memory=1024 * args.shared_memory):
        for row in driver.select(args.patterns):
            case, prefill = row.prepare(), "prefill" in row.op
            if not prefill and case.nbytes < LARGE_BYTES:
                continue
            case.check()
            us = time_us(case.call)
            rival = f"  FlashAttention 2 {flash_attention_us(*map(int, row.shape.split('x'))):.1f}" if prefill else ""
            print(
                f"{row.op:15} {row.shape:17} {us:8.1f} us  {case.h100_limit_us / us:4.0%} of the limit{rival}",
                flush=True,
            )


if __name__ == "__main__":
    main()
