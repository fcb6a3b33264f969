from collections.abc import Sequence

from torch import Tensor

from wootz._library import call, native
from wootz._tensors import dense, expect_rows, expect_shape, rows, writable_rows, write_back


def _stack(x: Tensor) -> Tensor:
    return dense(x[:, 0] if x.dim() == 4 and x.shape[1] == 1 else x)


def lora(y: Tensor, x: Tensor, a_slices: Sequence[Tensor], b_slices: Sequence[Tensor], adapter_ids: Tensor) -> Tensor:
    """y += b (a x) in place, with each token's own adapter. `a x` and the result are rounded once each.

    Args:
        y: [..., N], the result of any `linear`. The slices lie side by side in it, as a fused projection's layers do.
        x: [..., K] in float16 or bfloat16; on the CPU, float32 too. All but the ids have its dtype.
        a_slices: [adapters, rank, K] for each slice, with a rank of up to 256. A slice of rank 0 is left alone.
        b_slices: [adapters, width, rank] for each, with any scaling in it. Both may be 4-D, as vLLM's are.
        adapter_ids: [...] int32 or int64. A token whose id names no adapter, as -1, is left alone.
    """
    expect_rows("lora", x)
    expect_shape("lora", "y", y, (*x.shape[:-1], y.shape[-1] if y.dim() else 0))
    ids = dense(expect_shape("lora", "adapter_ids", adapter_ids, x.shape[:-1]).reshape(-1))
    a, b = [_stack(own) for own in a_slices], [_stack(own) for own in b_slices]
    call(native.lora, written := writable_rows(y), rows(x), a, b, ids)
    return write_back(y, written)
