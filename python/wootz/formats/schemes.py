"""How a checkpoint says that it is quantised.

A layer's tensors show whether and how its weight is quantised, so no ignore list can be misread. The config is needed
for what they do not show: what happens to activations, zero points, and schemes that only look like ours. Only random
weights, which have no checkpoint, take their format from it.
"""

import fnmatch
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from wootz.formats.spellings import spellings

ACTIVATIONS = ("auto", "16bit", "quantized")  # What a user may make of a scheme's.


@dataclass(frozen=True)
class Activations:
    quantized: bool = True
    static: bool = False  # Whether the layer has an input scale.
    power_of_two: bool = False


WEIGHT_ONLY, DYNAMIC, STATIC = Activations(quantized=False), Activations(), Activations(static=True)


class Declared(NamedTuple):
    """What a config says of a layer."""

    format: str | None = None  # As `pack` names it.
    activations: Activations = WEIGHT_ONLY
    layout: str = ""  # Of INT4 and MXFP4, unless it is the plainest: "awq", "gptq", "gptq_v2" or "compressed-tensors".
    group: int = 0  # Of INT4. 0 is a whole row.
    zeros: bool = False  # Whether its zero points may be other than 8.


Scheme = Callable[[str], Declared]  # By a layer's name.

_MODELOPT = {
    "FP8": Declared("fp8-tensor", STATIC),
    "FP8_PER_CHANNEL_PER_TOKEN": Declared("fp8", DYNAMIC),
    "FP8_PB_WO": Declared("fp8-block"),
    "FP8_BLOCK_SCALES": Declared("fp8-block", DYNAMIC),
    "NVFP4": Declared("nvfp4", STATIC),
    "W4A16_NVFP4": Declared("nvfp4"),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), Declared("mxfp4")),
}
INT4_GROUPS = (32, 64, 128, 256, 512, 1024, -1)
_FP8_STRATEGIES = {"tensor": "fp8-tensor", "channel": "fp8", "block": "fp8-block"}
_IGNORE_LISTS = ("ignore", "exclude_modules", "ignored_layers", "modules_to_not_convert")


def undeclared(layer: str) -> Declared:
    return Declared()


def _expect(name: str, value: Any, *allowed: Any) -> Any:
    """Gives the allowed spelling of `value`."""
    for known in allowed:
        if str(known).lower() == str(value).lower():
            return known
    raise ValueError(f"{name} is {value!r}, expected {' or '.join(map(repr, allowed))}")


def _names_for(layer: str) -> Iterator[str]:
    """Its own, those of the fused layers that it may be a part of, and then those of the modules around it."""
    stacked = re.sub(r"\.experts\.\d+\.", ".experts.", layer)
    for name in (layer, stacked):
        for own in name, re.sub("(gate|up)_proj$", "gate_up_proj", name), re.sub(r"\b[qkv]_proj$", "qkv_proj", name):
            yield from spellings(own)
    while layer := layer.rpartition(".")[0]:
        yield from spellings(layer)


def _modelopt(config: dict[str, Any]) -> Scheme:
    def of(entry: dict[str, Any], *others: str | None) -> Declared:
        algorithm = _expect("quant_algo", entry.get("quant_algo"), *_MODELOPT, *others)
        if "NVFP4" in str(algorithm):
            _expect("group_size", entry.get("group_size") or 16, 16)
        if "MXFP4" in str(algorithm):
            _expect("group_size", entry.get("group_size") or 32, 32)
        if algorithm in ("FP8_PB_WO", "FP8_BLOCK_SCALES"):
            _expect("group_size", entry.get("group_size") or 128, 128)
        return _MODELOPT.get(algorithm, Declared())

    if not config.keys() & {"quant_algo", "kv_cache_quant_algo", "kv_cache_scheme"}:
        raise ValueError("quant_algo is missing")
    default = of(config, "MIXED_PRECISION", None)
    entries = {name: of(entry) for name, entry in (config.get("quantized_layers") or {}).items()}
    return lambda layer: next((entries[name] for name in _names_for(layer) if name in entries), default)


def _compressed_int4(weights: dict[str, Any]) -> Declared:
    by_group = _expect("the strategy of INT4 weights", weights.get("strategy"), "group", "channel") == "group"
    group = _expect("group_size", weights.get("group_size"), *INT4_GROUPS) if by_group else 0
    _expect("actorder, as act-order may not permute groups,", weights.get("actorder") or None, None, "weight", "static")
    return Declared("int4", WEIGHT_ONLY, "compressed-tensors", max(group, 0), not weights.get("symmetric", True))


def _compressed_group(group: dict[str, Any]) -> Declared:
    weights, inputs = group["weights"], group.get("input_activations")
    bits = _expect("num_bits of weights", weights.get("num_bits", 8), 8, 4)
    _expect("output_activations", group.get("output_activations"), None)
    if bits == 4 and str(weights.get("type", "int")).lower() == "int":
        _expect("input_activations of INT4 weights", inputs or None, None)
        return _compressed_int4(weights)
    for role, args in (("weights", weights), ("input_activations", inputs)):
        if args:
            _expect(f"the type of {role}", args.get("type", "int"), "float")
            _expect(f"num_bits of {role}", args.get("num_bits", 8), bits)
            _expect(f"symmetric of {role}", args.get("symmetric", True), True)
    if bits == 4:
        if _expect("the strategy of 4-bit weights", weights.get("strategy"), "tensor_group", "group") == "group":
            _expect("group_size", weights.get("group_size"), 32)
            return Declared("mxfp4", layout="compressed-tensors")
        _expect("group_size", weights.get("group_size"), 16)
        format = "nvfp4"
    else:
        strategy = _expect("the strategy of 8-bit weights", weights.get("strategy") or "tensor", *_FP8_STRATEGIES)
        if strategy == "block":
            _expect("block_structure", weights.get("block_structure"), [128, 128], "128x128")
        format = _FP8_STRATEGIES[strategy]
    if not inputs:
        return Declared(format)
    dynamic = _expect("dynamic", inputs.get("dynamic", False), True, False, "local") is True
    return Declared(format, DYNAMIC if dynamic else STATIC)


def _compressed_tensors(config: dict[str, Any]) -> Scheme:
    _expect("transform_config", config.get("transform_config") or None, None)
    _expect("the format of sparsity_config", (config.get("sparsity_config") or {}).get("format", "dense"), "dense")
    groups = [group for group in (config.get("config_groups") or {}).values() if group.get("weights")]
    given = {target: _compressed_group(group) for group in groups for target in group["targets"]}
    patterns = {re.compile(key[3:]): found for key, found in sorted(given.items()) if key.startswith("re:")}

    def of(layer: str) -> Declared:
        """A name comes before a pattern, and a pattern before the class."""
        named = (given[name] for name in spellings(layer) if name in given)
        matching = (found for pattern, found in patterns.items() if any(map(pattern.match, spellings(layer))))
        return next(named, None) or next(matching, None) or given.get("Linear", Declared())

    return of


def _fp8(config: dict[str, Any]) -> Scheme:
    _expect("fmt", config.get("fmt", "e4m3"), "e4m3")
    blocks = _expect("weight_block_size", config.get("weight_block_size"), [128, 128], None)
    static = _expect("activation_scheme", config.get("activation_scheme", "dynamic"), "dynamic", "static") == "static"
    rounds = _expect("scale_fmt", config.get("scale_fmt"), None, "float", "ue8m0") == "ue8m0"
    return lambda layer: Declared("fp8-block" if blocks else "fp8-tensor", Activations(True, static, rounds))


def _int4(config: dict[str, Any], layout: str, zeros: bool) -> Scheme:
    _expect("bits", config.get("bits", config.get("w_bit")), 4)
    group = _expect("group_size", config.get("group_size", config.get("q_group_size", 128)), *INT4_GROUPS)
    for key in ("rotation", "adapter", "is_marlin_format"):
        _expect(key, config.get(key) or None, None)
    return lambda layer: Declared("int4", WEIGHT_ONLY, layout, max(group, 0), zeros)


def _awq(config: dict[str, Any]) -> Scheme:
    for key in ("version", "format"):
        _expect(key, config.get(key) or "gemm", "gemm")
    return _int4(config, "awq", bool(config.get("zero_point", True)))


def _gptq(config: dict[str, Any]) -> Scheme:
    layout = _expect(
        "checkpoint_format", config.get("checkpoint_format") or config.get("format") or "gptq", "gptq", "gptq_v2"
    )
    return _int4(config, layout, not config.get("sym", True))


def _mxfp4(config: dict[str, Any]) -> Scheme:
    return lambda layer: Declared("mxfp4" if ".experts." in layer else None)


_METHODS = {
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
    "gpt_oss_mxfp4": _mxfp4,  # As vLLM renames it.
}


def _read(config: dict[str, Any]) -> Scheme:
    method = str(config.get("quant_method", "modelopt")).lower().replace("ed_t", "ed-t")
    return _METHODS[_expect("the quantisation method", method, *_METHODS)](config.get("quantization", config))


def read_scheme(config: dict[str, Any] | None) -> Scheme:
    """Refuses a scheme that Wootz lacks, by name."""
    return undeclared if config is None else _read(config)


def read_declarations(config: dict[str, Any] | None) -> Scheme:
    """With the layers that the config ignores left as floats."""
    if config is None:
        return undeclared
    declared, lists = _read(config), config.get("quantization", config)
    entries = (entry for key in _IGNORE_LISTS for entry in lists.get(key) or ())
    ignored = re.compile("|".join([own[3:] if own[:3] == "re:" else fnmatch.translate(own) for own in entries] or "$"))
    return lambda layer: Declared() if any(map(ignored.match, _names_for(layer))) else declared(layer)


def check_cache_scheme(config: dict[str, Any] | None) -> None:
    """Refuses a checkpoint whose cache scales are for another format than FP8."""
    config = {} if config is None else config.get("quantization", config)
    _expect("kv_cache_quant_algo", config.get("kv_cache_quant_algo") or "none", "FP8", "none")
    if isinstance(scheme := config.get("kv_cache_scheme") or "FP8", str):
        _expect("kv_cache_scheme", scheme, "FP8")
    else:
        _expect("the type of kv_cache_scheme", scheme.get("type", "int"), "float")
        _expect("num_bits of kv_cache_scheme", scheme.get("num_bits", 8), 8)
