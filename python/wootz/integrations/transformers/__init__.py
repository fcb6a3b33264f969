"""`patch`, and a quantizer for ModelOpt's checkpoints. Importing this registers the latter with transformers."""

from wootz.integrations.transformers.patching import patch
from wootz.integrations.transformers.quantizer import ModelOptConfig

__all__ = ["ModelOptConfig", "patch"]
