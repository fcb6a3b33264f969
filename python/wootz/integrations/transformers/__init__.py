"""`patch`, and a quantizer for quantised checkpoints. Importing this registers the latter with transformers."""

from wootz.integrations.transformers.patching import patch
from wootz.integrations.transformers.quantizer import WootzConfig
from wootz.integrations.transformers.reporting import Report, report

ModelOptConfig = WootzConfig

__all__ = ["ModelOptConfig", "Report", "WootzConfig", "patch", "report"]
