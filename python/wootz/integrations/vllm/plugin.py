"""The entry point, which vLLM calls in each of its processes.

It registers a model loader. That hands layers to Wootz once their weights are read, before vLLM rearranges those.
"""

import functools
import importlib
import logging
import os

import wootz

SWITCH = "WOOTZ_VLLM"
PARTS = ("activations", "norms", "rope", "linear", "moe", "attention", "mla", "lora", "all_reduce")
KNOWN_RELEASES = ("0.26",)

logger = logging.getLogger("vllm.wootz")  # vLLM shows only its own.


def read_switch(text: str) -> tuple[frozenset[str], bool]:
    """The parts that are on, and whether to try a release of vLLM, or a card, that Wootz is not known to suit."""
    words = {word.strip().lower() for word in text.split(",")} - {"", "1", "on"}
    if unknown := words - {"0", "off", "force", *(f"-{part}" for part in PARTS)}:
        expected = f"off, force, or some of {', '.join(f'-{part}' for part in PARTS)}"
        raise ValueError(f"{SWITCH} has {min(unknown)!r}, expected {expected}")
    return frozenset(part for part in PARTS if not words & {"0", "off", f"-{part}"}), "force" in words


@functools.cache
def register() -> None:
    parts, forced = read_switch(os.environ.get(SWITCH, ""))
    if not parts:
        return
    version = importlib.import_module("vllm").__version__
    if not forced and ".".join(version.split(".")[:2]) not in KNOWN_RELEASES:
        logger.warning(
            "Wootz leaves vLLM %s its own kernels, because it knows the hooks of %s. %s=force tries them anyway.",
            version, " and ".join(KNOWN_RELEASES), SWITCH,
        )  # fmt: skip
        return
    try:
        from wootz.integrations.vllm.loader import install

        install(parts, cache_key=f"{wootz.__version__} {wootz.info('cpu')['build']} {sorted(parts)} {forced}")
    except (ImportError, AttributeError) as error:
        logger.warning("Wootz leaves vLLM %s its own kernels, because a hook has moved: %s", version, error)
