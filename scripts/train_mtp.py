"""Trains a small model shaped like DeepSeek V3, with a layer for multi-token prediction, on the bytes of some text.

python scripts/train_mtp.py FOLDER [TEXT_FILE...] [--steps N]
wootz generate FOLDER "This License" --raw --draft-tokens 2
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

LAYERS, HIDDEN, WINDOW, BATCH = 2, 128, 96, 8
PREDICTION_WEIGHT = 0.3  # Of its loss, as in the DeepSeek V3 report.
SHAPE = {
    "vocab_size": 256, "hidden_size": HIDDEN, "intermediate_size": 256, "first_k_dense_replace": 1,
    "num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16, "v_head_dim": 32, "n_routed_experts": 8, "n_group": 2, "topk_group": 1,
    "num_experts_per_tok": 2, "moe_intermediate_size": 64, "max_position_embeddings": 1024, "bos_token_id": None,
    "eos_token_id": None, "num_nextn_predict_layers": 1,
}  # fmt: skip


def byte_tokenizer() -> Any:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


def new_model() -> Any:
    """transformers has no prediction layer, so the model gets one layer more than it runs, and that the other parts."""
    config = transformers.AutoConfig.for_model("deepseek_v3", num_hidden_layers=LAYERS + 1, **SHAPE)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.config.num_hidden_layers, last = LAYERS, model.model.layers[LAYERS]
    last.enorm, last.hnorm, norm = (nn.RMSNorm(HIDDEN, config.rms_norm_eps) for _ in range(3))
    last.eh_proj, last.shared_head = nn.Linear(2 * HIDDEN, HIDDEN, bias=False), nn.ModuleDict({"norm": norm})
    return model


def losses(model: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Of the next token, and of the one after it."""
    inner, last = model.model, model.model.layers[LAYERS]
    states = inner(tokens[:, :-2], use_cache=False).last_hidden_state
    joined = last.eh_proj(torch.cat([last.enorm(inner.embed_tokens(tokens[:, 1:-1])), last.hnorm(states)], -1))
    mask = torch.full((1, 1, WINDOW, WINDOW), -torch.inf).triu(1)
    further = last(
        joined, attention_mask=mask, position_embeddings=inner.rotary_emb(joined, torch.arange(WINDOW)[None])
    )
    return (
        cross_entropy(model.lm_head(states).mT, tokens[:, 1:-1]),
        cross_entropy(model.lm_head(last.shared_head.norm(further)).mT, tokens[:, 2:]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("texts", type=Path, nargs="*", default=[Path(__file__).parents[1] / "LICENSE"])
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    torch.manual_seed(0)
    model, tokenizer = new_model(), byte_tokenizer()
    text = torch.tensor(tokenizer.encode(" ".join(word for path in args.texts for word in path.read_text().split())))
    if len(text) < WINDOW + 2:
        parser.error(f"the text has {len(text)} bytes, expected at least {WINDOW + 2}")
    windows, optimizer = text.unfold(0, WINDOW + 2, 1), torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=args.steps)
    for step in range(1, args.steps + 1):
        first, second = losses(model, windows[torch.randint(len(windows), (BATCH,))])
        torch.autograd.backward(first + PREDICTION_WEIGHT * second)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            print(f"step {step}: loss {first.item():.2f}, and {second.item():.2f} a token further", file=sys.stderr)
    model.save_pretrained(args.folder)
    tokenizer.save_pretrained(args.folder)


if __name__ == "__main__":
    main()
