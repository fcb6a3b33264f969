"""DeepSeek V3's prediction layer in plain torch, from section 2 of its technical report. Nothing here uses Wootz."""

import json

import torch
from safetensors.torch import load_file
from torch.nn import functional as F


class PredictionLayer:
    """For a checkpoint with plain rope."""

    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        prefix, device = f"model.layers.{self.config['num_hidden_layers']}.", torch.get_default_device()
        tensors = load_file(folder / "model.safetensors")
        self.tensors = {name.removeprefix(prefix): tensor.to(device, torch.float64) for name, tensor in tensors.items()}

    def norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], 1e-6)

    def linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T

    def rotate(self, x):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        speeds = self.config["rope_parameters"]["rope_theta"] ** -(torch.arange(pairs.shape[-1]) / pairs.shape[-1])
        return torch.view_as_real(pairs * torch.exp(1j * torch.arange(len(x))[:, None, None] * speeds)).flatten(-2)

    def attention(self, x):
        heads, plain, rank = (self.config[key] for key in ("num_attention_heads", "qk_nope_head_dim", "kv_lora_rank"))
        q = self.norm("self_attn.q_a_layernorm", self.linear("self_attn.q_a_proj", x))
        q, q_rotated = self.linear("self_attn.q_b_proj", q).unflatten(1, (heads, -1)).tensor_split([plain], 2)
        latent, k_rotated = self.linear("self_attn.kv_a_proj_with_mqa", x).tensor_split([rank], 1)
        both = self.linear("self_attn.kv_b_proj", self.norm("self_attn.kv_a_layernorm", latent))
        k, v = both.unflatten(1, (heads, -1)).tensor_split([plain], 2)
        q = torch.cat([q, self.rotate(q_rotated)], 2)
        k = torch.cat([k, self.rotate(k_rotated[:, None]).expand(-1, heads, -1)], 2)
        mixed = F.scaled_dot_product_attention(*(t.transpose(0, 1) for t in (q, k, v)), is_causal=True)
        return self.linear("self_attn.o_proj", mixed.transpose(0, 1).flatten(1))

    def expert(self, name, x):
        return self.linear(
            f"{name}.down_proj", F.silu(self.linear(f"{name}.gate_proj", x)) * self.linear(f"{name}.up_proj", x)
        )

    def mixture(self, x):
        c, scores = self.config, self.linear("mlp.gate", x).sigmoid()
        groups = (scores + self.tensors["mlp.gate.e_score_correction_bias"]).unflatten(1, (c["n_group"], -1))
        merits = groups.topk(2).values.sum(2)
        keys = groups.masked_fill(
            (merits < merits.topk(c["topk_group"]).values[:, -1:])[..., None], -torch.inf
        ).flatten(1)
        gates = scores * (keys >= keys.topk(c["num_experts_per_tok"]).values[:, -1:])
        gates = gates / gates.sum(1, keepdim=True) * c["routed_scaling_factor"]
        routed = sum(gate[:, None] * self.expert(f"mlp.experts.{i}", x) for i, gate in enumerate(gates.T))
        return routed + self.expert("mlp.shared_experts", x)

    def __call__(self, states, next_tokens):
        """The states that follow, and their logits."""
        embedded = self.tensors["model.embed_tokens.weight"][next_tokens]
        x = self.linear("eh_proj", torch.cat([self.norm("enorm", embedded), self.norm("hnorm", states.double())], 1))
        x = x + self.attention(self.norm("input_layernorm", x))
        x = self.norm("shared_head.norm", x + self.mixture(self.norm("post_attention_layernorm", x)))
        return x, self.linear("lm_head", x)
