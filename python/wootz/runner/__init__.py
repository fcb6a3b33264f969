"""The engine behind `wootz.load`. It owns the caches and batches, and turns logits into text."""
