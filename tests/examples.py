"""A call or two of every op, for the rules that all ops keep.

An example gives a function and its tensors by name. The function leaves its results in those tensors.
"""

from functools import partial

import torch

import wootz
from wootz import _library
from wootz.check import oracles
from wootz.check.tensors import int32, randn

native = torch.ops.wootz


def copies(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


def after(call, tensors):
    call(**(tensors := copies(tensors)))
    return tensors


def written_by(call, tensors):
    results = after(call, tensors)
    return [key for key, own in tensors.items() if not own.double().equal(results[key].double())]


def activation():
    return wootz.silu_and_mul, {"x": randn(3, 256), "out": randn(3, 128)}


def gate():
    return wootz.gate, {"x": randn(3, 256), "gates": randn(3, 2, 128), "weight": randn(128), "out": randn(3, 256)}


def delta_rule(tokens):
    """The first request checks drafts, and the second leaves a checkpoint."""
    total = 2 + tokens
    tensors = {name: randn(total, 2, 32) for name in "qk"} | {name: randn(total, 4) for name in "ab"}
    tensors |= {name: randn(total, 4, 16) for name in "vz"} | {name: torch.randn(4) for name in ("a_log", "dt_bias")}
    tensors |= {"states": torch.randn(5, 4, 16, 32), "conv_states": randn(5, 4, 192), "conv_weight": randn(192, 4)}
    tensors |= {"slots": int32([[3, 1], [0, 4]]), "lengths": int32([9, 90]), "q_starts": int32([0, 2, total])}
    tensors |= {"accepted": int32([2, 0]), "checkpoints": int32([[0, 0], [1, 2]])}
    return wootz.delta_rule, tensors | {"norm_weight": randn(16, scale=0.2), "out": randn(total, 64)}


def permute_cols():
    return wootz.permute_cols, {"x": randn(3, 256), "perm": torch.randperm(256), "out": randn(3, 256)}


def all_reduce():
    def call(weight, **others):
        wootz.all_reduce(peers=alone, norm=(weight, 1e-6), **others)

    [alone] = wootz.Peers.in_process(1, device=torch.get_default_device(), max_bytes=4096)
    return call, {"x": randn(3, 256), "weight": randn(256), "residual": randn(3, 256), "out": randn(3, 256)}


def rms_norm():
    tensors = {"x": randn(3, 256), "weight": randn(256), "residual": randn(3, 256), "out": randn(3, 256)}
    return partial(wootz.rms_norm, eps=1e-6), tensors


def branch_norm():
    call, tensors = rms_norm()
    return call, tensors | {"x_weight": randn(256), "residual_scale": randn(1)}


def quantizing(op, format):
    """Gives the op every tensor that its quantiser reads or writes."""
    tensors = {"x": randn(3, 256), "scale": torch.tensor([[0.01]])}
    example = op(tensors["x"], format, scale=None)

    def call(x, scale, data, scales):
        quantizer = wootz.Quantizer(format, scale) if format == "nvfp4" else wootz.Quantizer(format, limit=scale)
        op(x, quantizer, out=wootz.Quantized(data, scales))

    return call, tensors | {"data": example.data, "scales": example.scales.contiguous()}


def norm_then_quantize(x, format, **options):
    return wootz.rms_norm(x, None, 1e-6, quantize=format, **options)


def tensor_scale():
    return lambda out, x: _library.call(native.tensor_scale, out, x, 448), {"out": torch.ones(1, 1), "x": randn(3, 64)}


def widen_nvfp4():
    codes, scales = wootz.quantize(randn(3, 64), "nvfp4")

    def call(out, codes, scales):
        _library.call(native.widen_nvfp4, out, codes, scales, False)

    return call, {"out": randn(3, 64), "codes": codes, "scales": scales}


def rope():
    tensors = {"positions": int32([3, 1]), "slots": int32([5, 2]), "cos_sin": randn(4, 64), "q": randn(2, 4, 64)}
    tensors |= {name: randn(2, 2, 64) for name in ("k", "v")}
    tensors |= {name: randn(2, 4, 2, 64) for name in ("k_cache", "v_cache")}
    return wootz.rope, tensors | {name: randn(64) for name in ("q_weight", "k_weight")}


def write_cache():
    tensors = {name: randn(2, 2, 64) for name in ("k", "v")} | {"slots": int32([5, 2])}
    tensors |= {name: randn(2, 4, 2, 64) for name in ("k_cache", "v_cache")}
    return wootz.write_cache, tensors | {"k_scale": torch.tensor([0.5]), "v_scale": torch.tensor([0.3, 2])}


def mla_rope():
    tensors = {"positions": int32([3, 1]), "slots": int32([5, 2]), "cos_sin": randn(4, 16), "q_rope": randn(2, 4, 16)}
    tensors |= {"latent": randn(2, 32), "k_rope": randn(2, 16), "cache": randn(2, 4, 48), "weight": randn(32)}
    return wootz.mla_rope, tensors


def linear(format, tokens):
    tensors = {"x": randn(tokens, 1024), "bias": randn(96), "residual": randn(tokens, 96), "out": randn(tokens, 96)}
    if format == "plain":
        return wootz.linear, tensors | {"w": randn(96, 1024)}
    w = wootz.pack(randn(96, 1024), format, activations="fp8" if "fp8" in str(format) else "16bit")
    if w.quantizer is None:
        return partial(wootz.linear, w=w), tensors

    def call(x, scales, **others):
        wootz.linear(wootz.Quantized(x, scales.transpose(0, -1)), w, **others)

    x, scales = wootz.quantize(tensors["x"], w.quantizer)
    return call, tensors | {"x": x, "scales": scales.T.contiguous()}


def linear_with_norm():
    def call(norm_weight, **others):
        wootz.linear(w=w, norm=(norm_weight, 1e-6), **others)

    w = wootz.pack(randn(96, 1024, scale=0.03), "nvfp4")
    return call, {"x": randn(2, 1024), "norm_weight": randn(1024), "normalized": randn(2, 1024), "out": randn(2, 96)}


def linear_per_head(format):
    tensors = {"x": randn(5, 3, 256), "bias": randn(3, 96), "residual": randn(5, 3, 96), "out": randn(5, 3, 96)}
    if format == "plain":
        return wootz.linear, tensors | {"w": randn(3, 96, 256)}
    return partial(wootz.linear, w=wootz.pack(randn(3, 96, 256), format)), tensors


def lora():
    def call(y, x, a, b, ids):
        wootz.lora(y, x, [a, a], [b, b], ids)

    tensors = {"y": randn(3, 192), "x": randn(3, 2048), "a": randn(2, 16, 2048, scale=0.02), "b": randn(2, 96, 16)}
    return call, tensors | {"ids": int32([1, -1, 0])}


def route():
    def call(weights, ids, **others):
        wootz.route(top_k=3, scoring="sigmoid", groups=4, top_groups=2, out=(weights, ids), **others)

    tensors = {"logits": randn(3, 64), "bias": torch.randn(64), "padding": torch.tensor([0, 1, 0], dtype=torch.uint8)}
    tensors |= {"expert_scales": torch.rand(64), "shared_logits": randn(3, 1)}
    return call, tensors | {"weights": torch.ones(3, 4), "ids": torch.ones(3, 3, dtype=torch.int32)}


def moe(format, tokens):
    experts = wootz.pack_experts(randn(4, 256, 256, scale=0.04), randn(4, 256, 128, scale=0.04), format)
    tensors = {name: randn(tokens, 256) for name in ("x", "residual", "out")}
    tensors |= {"weights": torch.rand(tokens, 2), "ids": torch.randint(5, (tokens, 2))}
    return partial(wootz.moe, experts=experts), tensors | {"expert_map": int32([3, 1, -1, 0, 2])}


def moe_batched(format):
    experts = wootz.pack_experts(randn(3, 256, 256, scale=0.04), randn(3, 256, 128, scale=0.04), format)
    tensors = {"x": randn(3, 40, 256), "out": randn(3, 40, 256), "counts": int32([40, 0, 7])}
    return partial(wootz.moe_batched, experts=experts), tensors


def requests(queries):
    tensors = {"page_table": torch.randperm(24).int().view(2, 12), "kv_lens": int32([190, 77])}
    return tensors | ({"q_starts": int32([0, queries, 2 * queries])} if queries > 1 else {})


def attention(queries):
    tensors = {name: randn(2 * queries, 4, 64) for name in ("q", "out")}
    tensors |= {name: randn(24, 16, 2, 64) for name in ("k_cache", "v_cache")}
    tensors |= {"k_scale": torch.tensor([0.5, 0.7]), "v_scale": torch.tensor([0.9]), "sinks": randn(4)}
    return wootz.attention, tensors | requests(queries)


def mla_attention(queries):
    tensors = {"q": randn(2 * queries, 16, 576), "out": randn(2 * queries, 16, 512), "cache": randn(24, 16, 576)}
    return partial(wootz.mla_attention, scale=0.04), tensors | requests(queries)


def attention_plan():
    return wootz.attention_plan, {"kv_lens": int32([190, 77]), "q_starts": int32([0, 1, 4]), "out": torch.arange(3)}


def merge_attn_states():
    tensors = {name: randn(3, 4, 64) for name in ("a", "b", "out")}
    return wootz.merge_attn_states, tensors | {name: torch.randn(4, 3) for name in ("a_lse", "b_lse")}


def gather_cache():
    tensors = {"cache": randn(4, 16, 2, 64), "page_table": int32([[3, 1], [0, 2]]), "starts": int32([0, 20, 25])}
    return partial(wootz.gather_cache, tokens=25), tensors | {"offsets": int32([2, 15]), "out": randn(25, 2, 64)}


def sample():
    tensors = {"logits": randn(2, 3000), "temperature": torch.tensor([0.9, 1.2]), "top_p": torch.tensor([0.9, 0.8])}
    tensors |= {
        "top_k": int32([900, 0]),
        "seeds": int32([4, 5]),
        "offsets": int32([7, 8]),
        "min_p": torch.tensor([0.0, 0.1]),
    }
    return wootz.sample, tensors | {"out": torch.tensor([-1, -1])}


def penalize():
    tensors = {"logits": randn(4, 300), "history": torch.randint(300, (2, 40)), "lengths": int32([39, 40, 7, 8])}
    tensors |= {"prompt_lengths": int32([20, 3]), "repetition_penalty": torch.tensor([1.5, 1.5, 1, 2])}
    return wootz.penalize, tensors | {name: torch.rand(4) for name in ("presence_penalty", "frequency_penalty")}


def pack():
    w, layer = wootz.pack(randn(6, 64), "nvfp4"), oracles.random_nvfp4(6, 64)
    tensors = {"out": w.tensors[0], "codes": layer["weight"], "scales": layer["weight_scale"]}

    def call(out, codes, scales, row_scales):
        _library.call(native.pack, out, list(w.spec), codes, scales, row_scales, None, None)

    return call, tensors | {"row_scales": torch.rand(6)}


def dequantize():
    return wootz.pack(randn(6, 64), "nvfp4").dequantize, {"rows": torch.tensor([4, 0, 4]), "out": torch.rand(3, 64)}


# An example's name starts with that of its op.
PLAIN = (activation, permute_cols, rms_norm, rope, route, sample, tensor_scale, widen_nvfp4, pack, dequantize)
EXAMPLES = {make.__name__: make for make in PLAIN}
for name, op in (("quantize", wootz.quantize), ("rms_norm", norm_then_quantize)):
    EXAMPLES |= {f"{name}-{format}": partial(quantizing, op, format) for format in ("fp8", "nvfp4")}
for format in ("plain", None, "nvfp4", "fp8", "fp8-block", "int4", "lossless"):
    EXAMPLES |= {f"linear-{format}-{tokens}": partial(linear, format, tokens) for tokens in (4, 72)}
for format in (None, "nvfp4", "fp8", "fp8-block", "mxfp4"):
    EXAMPLES |= {f"moe-{format}-{tokens}": partial(moe, format, tokens) for tokens in (4, 72)}
    EXAMPLES[f"moe_batched-{format}"] = partial(moe_batched, format)
EXAMPLES |= {f"linear_per_head-{format}": partial(linear_per_head, format) for format in ("plain", None, "nvfp4")}
EXAMPLES |= {make.__name__: make for make in (attention_plan, merge_attn_states, gather_cache, lora, all_reduce)}
EXAMPLES |= {"penalize": penalize, "gate": gate, "rms_norm-branch": branch_norm}
EXAMPLES |= {f"delta_rule-{tokens}": partial(delta_rule, tokens) for tokens in (1, 70)}
EXAMPLES |= {"rope-write_cache": write_cache, "rope-mla": mla_rope, "linear-norm": linear_with_norm}
for make in attention, mla_attention:
    EXAMPLES |= {f"{make.__name__}-{queries}": partial(make, queries) for queries in (1, 3, 30)}
