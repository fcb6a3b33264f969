"""The manual's examples and links."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import wootz

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


PRELUDE, *EXAMPLES = (
    code for name in ("ops", "attention", "delta", "experts", "gpus") for code in examples(f"docs/{name}.md")
)


@pytest.fixture
def alone(tmp_path):
    """As under torchrun with one rank, with torch's default dtype put back afterwards."""
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("code", EXAMPLES, ids=lambda code: re.search(r"wootz\.(\w+)", code)[1])
def test_an_example_holds(device, alone, code):
    assert "assert " in code
    exec(PRELUDE + code, {})


# What releases have shown. Programs that use these must keep working.
OPS = """all_reduce attention attention_plan delta_rule fatrelu_and_mul gate gather_cache gelu_and_mul gelu_fast
gelu_new gelu_quick gelu_tanh_and_mul linear lora merge_attn_states mla_attention mla_rope moe moe_batched mul_and_silu
pack pack_experts penalize permute_cols quantize rms_norm rope route sample silu_and_mul swigluoai_and_mul
write_cache"""
OTHERS = """ExpertsSpec Norm PackedExperts PackedWeight Peers Quantized Quantizer Reduction WeightSpec fence free_memory
info settings"""


def test_the_public_names_stay():
    assert set(wootz.__all__) == {*OPS.split(), *OTHERS.split()}
    assert all(callable(getattr(wootz, name)) for name in (*wootz.__all__, "Model", "load", "patch"))


def test_the_table_of_families_follows_from_the_code():
    script = runpy.run_path(ROOT / "scripts/family_table.py")
    assert script["table"]() in script["PAGE"].read_text(encoding="utf-8")


def test_every_op_has_an_example():
    assert not set(OPS.split()) - set(re.findall(r"wootz\.(\w+)\(", "".join(EXAMPLES)))


@pytest.mark.hub
@pytest.mark.slow
def test_the_readmes_example(capsys):
    [code] = examples("README.md")
    exec(code, {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.hub
@pytest.mark.slow
def test_the_runners_examples(capsys):
    """But for the last, whose adapters are the reader's."""
    exec("".join(examples("docs/models.md")[:-1]), names := {})
    assert "Paris" in capsys.readouterr().out and names["texts"][0] == " Paris"
    assert "Rome" in names["messages"][4]["content"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
