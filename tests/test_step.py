"""Models under another engine than the runner: one that lays out its caches as vLLM does."""

import pytest
import torch

import wootz
from checkpoints import DEEPSEEK, QWEN3_MOE, write_tiny
from wootz.check.tensors import assert_same_bits, int32
from wootz.layers.step import CacheSpec, Requests, Tokens

PAGE, PAGES, TOKENS = 64, 5, [(7 * i + 3) % 256 for i in range(150)]
CONFIGS = {
    "windows": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    "moe": QWEN3_MOE,
    "mla": DEEPSEEK,
}


class GroupedStep:
    """Each layer has its own order of pages. A token's keys and values lie side by side, with NaN in unused slots."""

    is_unbroken = True

    def __init__(self, network):
        specs = network.config.cache_specs(network.split)
        self.tables, self.caches = [torch.randperm(PAGES).int() for _ in specs], []
        for spec in specs:
            widths = [shape[-1] for shape in spec.shapes]
            both = torch.full((PAGES, PAGE, *spec.shapes[0][:-1], sum(widths)), torch.nan, dtype=network.dtype)
            self.caches.append(both.split(widths, -1))

    def cos_sin(self, rope):
        return rope.table(512, torch.get_default_device())

    def over(self, start, end):
        self.start, self.end = start, end
        return self

    def tokens(self, layer):
        positions = torch.arange(self.start, self.end)
        return Tokens(positions=positions, slots=self.tables[layer][positions // PAGE].long() * PAGE + positions % PAGE)

    def cache(self, layer):
        return self.caches[layer]

    def attend(self, layer, kernel, q, out):
        table, lengths, starts = self.tables[layer][None], int32([self.end]), int32([0, len(q)])
        requests = Requests(page_table=table, kv_lens=lengths, q_starts=starts, max_q_len=len(q), keys=self.end)
        kernel(q, self.cache(layer), requests, None, out)

    def own_attention(self, layer):
        return None


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_model_runs_on_another_engines_caches(device, tmp_path, kind):
    model = wootz.load(write_tiny(tmp_path, **CONFIGS[kind]), device=device, dtype="bfloat16", batch_invariant=True)
    network, step = model.network, GroupedStep(model.network)
    chunks = [(0, 100), (100, 149), (149, 150)]
    hidden = [network.hidden_states(torch.tensor(TOKENS[start:end]), step.over(start, end)) for start, end in chunks]
    assert_same_bits(network.logits(torch.cat(hidden)), model.logits(TOKENS))


def test_cache_specs_name_each_layers_window(tmp_path):
    network = wootz.load(write_tiny(tmp_path, **CONFIGS["windows"]), device="cpu").network
    shapes = (2, 32), (2, 32)
    assert network.config.cache_specs(network.split) == [CacheSpec(shapes), CacheSpec(shapes, 40)]
