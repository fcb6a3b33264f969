"""The plugin for vLLM, and Wootz under the names of vLLM's own ops. Importing this does not import vLLM."""

from wootz.integrations.vllm.ops import register_ops
from wootz.integrations.vllm.plugin import register

__all__ = ["register", "register_ops"]
