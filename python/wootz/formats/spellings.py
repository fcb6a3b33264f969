"""The names that checkpoints give a language model's tensors and layers, and the one by which Wootz knows each."""

import re
from collections.abc import Iterator

_WITHIN = re.compile(r"^(?:model\.)?language_model\.(?:model\.)?")
_PREFIXES = ("model.", "model.language_model.", "language_model.model.")
_ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def canonical(name: str) -> str:
    """As most families have it, outside any multimodal model."""
    name = _WITHIN.sub("model.", name.replace("language_model.model.blocks.", "model.layers."))
    name = re.sub(r"^model\.lm_head", "lm_head", name).replace(".block_sparse_moe.", ".mlp.")
    name = re.sub(r"(?<=\.experts\.)(\d+)\.(w[123])\b", lambda found: f"{found[1]}.{_ROLES[found[2]]}", name)
    return name.replace(".mlp.e_score_correction_bias", ".mlp.gate.e_score_correction_bias")


def is_of_language_model(name: str) -> bool:
    """Of a canonical name."""
    return name.startswith(("model.layers.", "model.embed_tokens", "model.per_layer_", "model.norm.", "lm_head."))


def spellings(layer: str) -> Iterator[str]:
    """Those of a canonical name, which comes first."""
    numbered = layer
    for number, role in _ROLES.items():
        numbered = re.sub(rf"(\.experts\.\d+\.){role}$", rf"\g<1>{number}", numbered)
    for name in dict.fromkeys((layer, numbered.replace(".mlp.", ".block_sparse_moe."))):
        if name.startswith("model."):
            yield from (prefix + name.removeprefix("model.") for prefix in _PREFIXES)
        else:
            yield from (name, f"language_model.{name}")
