"""The manual's examples and links."""

import inspect
import re
from pathlib import Path

import pytest
import torch

import wootz

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


PRELUDE, *EXAMPLES = (code for name in ("ops", "attention", "experts", "gpus") for code in examples(f"docs/{name}.md"))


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


def test_every_op_has_an_example():
    ops = {name for name, op in vars(wootz).items() if inspect.isfunction(op) and ".ops." in op.__module__}
    assert len(ops) > 25 and not ops - set(re.findall(r"wootz\.(\w+)\(", "".join(EXAMPLES)))


@pytest.mark.hub
@pytest.mark.slow
def test_the_readmes_example(capsys):
    [code] = examples("README.md")
    exec(code, {})
    assert "Paris" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
