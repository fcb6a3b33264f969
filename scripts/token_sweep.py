"""Shows how much one more token can cost a linear layer, from 1 to 512 tokens. It needs a GPU."""

import argparse
import itertools

from wootz.bench import linear
from wootz.bench.case import replay_us


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", action="store_true", help="time every count, not only those around a multiple of 16")
    parser.add_argument("--deepseek", action="store_true", help="take DeepSeek's shapes in block FP8, not Llama's")
    args = parser.parse_args()
    counts = [count for count in range(1, 513) if args.every or count % (8 if count < 128 else 16) < 2 or count == 2]

    formats = ("fp8-block",) if args.deepseek else ("nvfp4", None, "fp8-tensor", "fp8-block")
    for format, (n, k) in itertools.product(formats, linear.DEEPSEEK if args.deepseek else linear.DENSE_8B):
        us = {}
        for count in counts:
            (case := linear.gemm(format, count, n, k)).call(0)
            us[count] = replay_us(case.call, 32 if case.h100_limit_us < 20 else 8, 3)
        steps = sorted(((us[count] / us[count - 1] - 1, count) for count in counts if count - 1 in us), reverse=True)
        worst = ", ".join(f"{step:+.0%} at {count} ({us[count]:.1f} us)" for step, count in steps[:3])
        print(f"{format or 'bf16':10} {n:5} x {k:5}  {worst}", flush=True)


if __name__ == "__main__":
    main()
