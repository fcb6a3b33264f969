"""The entry point, which vLLM calls in each of its processes.

It wraps vLLM's model loaders and does nothing more, so that a release in which the rest fails is left as it was.
"""

import functools
import importlib
import logging
from types import SimpleNamespace
from typing import Any, get_args

import wootz
from wootz.integrations.vllm.switch import MOVED, SWITCH, Left, Switch, logger


def _wrapped(base: Any) -> type:
    class Loader(base):  # type: ignore[misc]
        def load_model(self, *args: Any, **given: Any) -> Any:
            own = functools.partial(super().load_model, *args, **given)
            try:
                from wootz.integrations.vllm.loader import Loading

                loading = Loading(self, *args, **given)
            except Left as reason:
                logger.warning("Wootz leaves the model to vLLM, because %s.", reason)
            except MOVED as error:
                logger.warning("Wootz leaves the model to vLLM, because a hook has moved: %s", error)
            else:
                return loading.run(own)
            return own()

    Loader.__name__ = base.__name__
    return Loader


def _install(switch: Switch) -> None:
    envs, loaders = (importlib.import_module(f"vllm.{name}") for name in ("envs", "model_executor.model_loader"))
    # Every variable in this table is part of the key of vLLM's compile cache.
    key = f"{wootz.__version__} {wootz.info('cpu')['build']} {sorted(switch.parts)} {switch.forced}"
    envs.environment_variables[SWITCH] = lambda: key
    log = logging.getLogger(loaders.__name__)
    log.disabled, was = True, log.disabled  # It would have two lines for each.
    try:
        for name in get_args(loaders.LoadFormats):
            base = loaders.get_model_loader_cls(SimpleNamespace(load_format=name))
            loaders.register_model_loader(name)(_wrapped(base))
    finally:
        log.disabled = was


@functools.cache
def register() -> None:
    if (switch := Switch.read()).parts:
        try:
            _install(switch)
        except MOVED as error:
            logger.warning("Wootz leaves vLLM its own kernels, because a hook has moved: %s", error)
