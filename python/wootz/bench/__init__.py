"""`wootz bench`: the public ops with default settings, checked against torch and timed in CUDA graphs."""
