"""The native path: vLLM runs the layers that the runner runs, on its own caches and metadata."""
