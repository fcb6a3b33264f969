"""Model architectures: which ops a layer calls, on which weights."""
