"""A model's perplexity in each format, beside that of transformers on the same dequantised weights.

python scripts/perplexity.py [MODEL] [--text FILE] [--device DEVICE]
"""

import argparse
import operator
from pathlib import Path

import torch
import transformers

import wootz

WINDOW = 512
FUSED = {
    "mixer.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "mixer.out": ("self_attn.o_proj",),
    "mlp.gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.down": ("mlp.down_proj",),
}


def perplexity(logits: list[torch.Tensor], windows: list[list[int]]) -> float:
    targets = torch.tensor([token for window in windows for token in window[1:]])
    return torch.nn.functional.cross_entropy(torch.cat([rows[:-1].cpu() for rows in logits]), targets).exp().item()


def twin_of(model: "wootz.Model") -> torch.nn.Module:
    twin = transformers.AutoModelForCausalLM.from_pretrained(model.folder, dtype=torch.float32)
    for ours, theirs in zip(model.network.layers, twin.model.layers, strict=True):
        for name, parts in FUSED.items():
            values = torch.cat([weight.dequantize() for weight in operator.attrgetter(name)(ours).weights])
            layers = [theirs.get_submodule(part) for part in parts]
            for layer, rows in zip(layers, values.split([layer.out_features for layer in layers]), strict=True):
                layer.weight.copy_(rows)
    return twin.to(model.device)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).parent.parent / "LICENSE")
    parser.add_argument("--device")
    args = parser.parse_args()
    print("| Weights | transformers | 16-bit activations | Quantised activations |\n|---|---|---|---|")
    for format in (None, "fp8", "fp8-tensor", "fp8-block", "nvfp4", "mxfp4", "int4"):
        models = [
            wootz.load(args.model, device=args.device, quantize=format, activations=activations)
            for activations in ("16bit", "quantized")[: 1 if format in (None, "mxfp4", "int4") else 2]
        ]
        tokens = models[0].tokenizer.encode(" ".join(args.text.read_text().split()))
        windows, twin = [tokens[i : i + WINDOW] for i in range(0, len(tokens), WINDOW)], twin_of(models[0])
        figures = [perplexity([twin(torch.tensor([w], device=models[0].device)).logits[0] for w in windows], windows)]
        figures += [perplexity([model.logits(window) for window in windows], windows) for model in models]
        cells = [f"{figure:.3f}" for figure in figures] + [""] * (3 - len(figures))
        print(f"| {format or 'bfloat16'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
