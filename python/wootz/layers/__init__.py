"""What models are made of: which ops a layer calls, on which weights. No layer knows a family or an engine."""
