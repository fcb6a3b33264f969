"""Rewrites the table of families and formats in docs/models.md, from the code."""

import re
from pathlib import Path

from wootz.formats import BY_NAME
from wootz.layers.attention import AttentionConfig
from wootz.layers.delta import DeltaConfig
from wootz.layers.mla import MlaConfig
from wootz.layers.moe import MoeConfig
from wootz.models import FAMILIES, model_config

PAGE = Path(__file__).resolve().parents[1] / "docs/models.md"
PARTS = {AttentionConfig: "GQA", MlaConfig: "MLA", DeltaConfig: "delta rule", MoeConfig: "experts"}


def table() -> str:
    """A family's layers are those of transformers' default config."""
    formats = ", ".join(["16-bit", *(f"`{name}`" for name in BY_NAME if name)])
    lines = [f"| Family | `model_type` | Layers | Formats: {formats} |", "|---|---|---|---|"]
    for name, family in FAMILIES.items():
        config = model_config({"model_type": name, "head_dim": 128})  # Some defaults make no whole heads.
        kinds = {type(own) for layer in config.layers for own in (layer.mixer, layer.mlp)}
        parts = [title for kind, title in PARTS.items() if kind in kinds] + ["MTP"] * bool(config.predictor)
        types = ", ".join(f"`{own}`" for own in (name, *family.wrappers))
        lines.append(f"| {family.title} | {types} | {', '.join(parts)} | All |")
    return "\n".join(lines) + "\n"


def rewritten(page: str) -> str:
    return re.sub(r"^\| Family \|.*\n(\|.*\n)*", table(), page, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
