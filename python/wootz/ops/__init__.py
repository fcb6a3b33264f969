"""The ops, a module for each family. Each allocates its results and calls its namesake in `torch.ops.wootz`."""
