"""Loading one model: as Wootz's own if it can, else as vLLM's with Wootz's layers. It logs what came of that."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch import nn
from vllm import envs
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.model_loader import DefaultModelLoader, DummyModelLoader, RunaiModelStreamerLoader

import wootz
from wootz.checkpoint.files import one_line
from wootz.integrations.vllm import trial, verdicts
from wootz.integrations.vllm.layers import Takeover, add_passes
from wootz.integrations.vllm.layers.takeover import language_model
from wootz.integrations.vllm.switch import MOVED, Left, Switch, leave_if, logger
from wootz.ops import packing
from wootz.runtime import resolve_device

# The others build a model their own way, or fill it with tensors that are in the layout of vLLM's kernels.
STREAMING_LOADERS = (DefaultModelLoader, DummyModelLoader, RunaiModelStreamerLoader)
SAMPLING = " It leaves random sampling, because its own is not known to be faster."

Load = Callable[[], nn.Module]  # A loader's own `load_model`.


def _agreed(reason: str | None) -> None:
    """Raises on all the ranks of a model, if any has a reason."""
    for group in get_tp_group(), get_pp_group():
        if group.world_size > 1:
            dist.all_gather_object(reasons := [reason] * group.world_size, reason, group=group.cpu_group)
            reason = next(filter(None, reasons), None)
    if reason:
        raise Left(reason)


@contextlib.contextmanager
def _on_all_ranks() -> Iterator[None]:
    """If it leaves something on one, it does so on all."""
    try:
        yield
    except Left as error:
        reason = str(error)
    except MOVED as error:
        reason = f"a hook has moved: {one_line(error)}"
    else:
        reason = ""
    _agreed(reason)


class Loading:
    """Making one changes nothing, and raises if vLLM is to keep the whole model."""

    def __init__(self, loader: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> None:
        self.loader, self.config, self.model_config = loader, vllm_config, model_config
        self.switch, kind = Switch.read(), vllm_config.device_config.device_type
        offload, transfer = vllm_config.offload_config, vllm_config.weight_transfer_config
        leave_if(
            {
                f"the load format is {loader.load_config.load_format}": not isinstance(loader, STREAMING_LOADERS),
                f"Wootz has no kernels for this {kind}": kind not in ("cpu", resolve_device().type),
                "vLLM's batch invariance is on": envs.VLLM_BATCH_INVARIANT,
                "weights are offloaded": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
                "weights are shared with other engines": vllm_config.model_share_config,
                "weights are updated in place": transfer and transfer.backend not in ("nccl", "ipc"),
            }
        )
        self.device, self.evidence, self.recipe, self.reason = resolve_device(kind), "", None, ""
        rewritten = isinstance(loader, DummyModelLoader) or model_config.enable_sleep_mode or transfer
        if "lossless" in self.switch.parts and not rewritten:
            least = packing.lossless_gains_from(self.device, model_config.dtype)
            self.switch = self.switch._replace(lossless_from=least)
        try:
            with _on_all_ranks():
                from wootz.integrations.vllm.native import choice, model

                recipe = choice.recipe(vllm_config, model_config, prefix, self.switch)
            self.recipe, self._create = recipe, functools.partial(model.create, recipe, self.switch)
        except Left as reason:
            self.reason = str(reason)
        if not self.switch.forced:
            with _on_all_ranks():
                self.evidence = verdicts.require_speed(self.device)
                trial.require(self.device, model_config, native=bool(self.recipe))

    def _load(self, load: Load, load_weights: Callable[[Any, Any], None], native: bool) -> tuple[Any, Takeover]:
        def fill(built: nn.Module, model_config: Any) -> None:
            load_weights(built, model_config)
            takeover.of(language_model(built) if native else built)

        takeover = Takeover(self.config, self.switch)
        create = self._create if native else self.loader.create_model
        with mock.patch.multiple(self.loader, load_weights=fill, create_model=create):
            takeover.finish(built := load())
        return built, takeover

    def _natively(self, load: Load) -> tuple[nn.Module, str]:
        def make_up(built: Any, model_config: Any) -> None:
            assert self.recipe
            built.load_weights(self.recipe.random(self.device))
            for tower in set(built.children()) - {built.language_model} if self.recipe.config.is_multimodal else ():
                load_weights(tower, model_config)

        load_weights, is_dummy = self.loader.load_weights, isinstance(self.loader, DummyModelLoader)
        with _on_all_ranks():
            try:
                built, takeover = self._load(load, make_up if is_dummy else load_weights, native=True)
            except ValueError as error:
                raise Left(f"Wootz cannot read its weights: {one_line(error)}") from None
        if (own := language_model(built)).unread:
            raise ValueError(f"the checkpoint lacks {min(own.unread)}")
        name = self.model_config.architectures[0]
        return built, f"runs {name} as its own model.{SAMPLING}{own.remarks}{takeover.leaves()}"

    def _by_layers(self, load: Load) -> tuple[nn.Module, str]:
        name = self.model_config.architecture
        if self.recipe and not self.switch.forced:  # The trial so far was of the other path.
            try:
                with _on_all_ranks():
                    trial.require(self.device, self.model_config, native=False)
            except Left as reason:
                return load(), f"leaves {name} to vLLM, because {reason}."
        add_passes(self.config, self.switch)
        built, takeover = self._load(load, self.loader.load_weights, native=False)
        return (
            built,
            f"takes over {takeover.takes()} of {name}. It leaves the model, because {self.reason}.{takeover.leaves()}",
        )

    def run(self, load: Load) -> nn.Module:
        layers = self.config.compilation_config.static_forward_context
        earlier, loaded = set(layers), None
        if self.recipe:
            try:
                loaded = self._natively(load)
            except Left as reason:
                self.reason = str(reason)
        if self.recipe and not loaded:
            for name in set(layers) - earlier:
                del layers[name]
            gc.collect()
        built, story = loaded or self._by_layers(load)
        if get_tp_group().is_first_rank:
            logger.info("Wootz %s %s%s", wootz.__version__, story, self.evidence)
        return built
