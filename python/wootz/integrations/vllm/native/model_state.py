"""What vLLM does on either side of a step's graph. With few requests, its host work is the bound."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler

import wootz
from wootz.integrations.vllm.layers.takeover import language_model
from wootz.integrations.vllm.native.step import are_all_ours


class GreedySampler(Sampler):  # type: ignore[misc]
    """A decode step whose requests all want just the likeliest token takes one launch. Any other step is vLLM's."""

    def __init__(self, original: Any, requests: int, device: torch.device) -> None:
        self.__dict__.update(vars(original))
        self._ones, self._zeros = (torch.full((requests,), own, dtype=torch.int32, device=device) for own in (1, 0))

    def __call__(self, logits: Tensor, input_batch: Any) -> Any:
        rows, count = input_batch.idx_mapping_np, len(logits)
        plain = not (self.sampling_states.temperature.np[rows].any() or self.needs_logits_processing[rows].any())
        if not plain or input_batch.has_prefill or count != len(rows) or self.get_logprobs_dims(rows):
            return super().__call__(logits, input_batch)
        return SamplerOutput(
            sampled_token_ids=wootz.sample(logits, temperature=0).view(-1, 1), logprobs_tensors=None, num_nans=None,
            num_sampled=self._ones[:count], num_rejected=self._zeros[:count],
        )  # fmt: skip


class ModelState(DefaultModelState):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, *others: Any) -> None:
        super().__init__(vllm_config, *others)
        self._drafts = vllm_config.speculative_config is not None
        self._attends = are_all_ours(language_model(self.model).model.owners.values())

    def prepare_attn(self, input_batch: Any, mode: Any, *others: Any, for_capture: bool = False, **named: Any) -> Any:
        if mode == CUDAGraphMode.FULL and self._attends and not (for_capture or self._drafts):
            return {}  # The graph has all it needs.
        return super().prepare_attn(input_batch, mode, *others, for_capture=for_capture, **named)

    def custom_sampler(self, sampler: Any) -> tuple[Any, None] | None:
        reports = sampler.compute_nans or sampler.return_sampling_mask or sampler.trace_replay_state
        if type(sampler) is not Sampler or reports or self._drafts:
            return None
        return GreedySampler(sampler, self.max_num_reqs, self.device), None


class HybridModelState(ModelState, MambaHybridModelState):  # type: ignore[misc]
    """For a model with delta rule layers.

    With prefix caching, a request's state moves on whenever its tokens begin a page. vLLM looks for that on the GPU,
    before and after every step. Without drafts the host knows when it is due, and nothing is ever due afterwards.
    """

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self._pages = np.full(self.max_num_reqs, -1)  # Each request's, in its last step.

    def add_request(self, req_index: int, *others: Any) -> None:
        super().add_request(req_index, *others)
        self._pages[req_index] = -1

    def preprocess_state(self, input_batch: Any, *others: Any) -> None:
        if self.prefix_caching and not self._drafts:
            rows, lengths = input_batch.idx_mapping_np, input_batch.seq_lens_cpu_upper_bound.numpy()
            pages = (lengths[: len(rows)] - 1) // self._mamba_ctx.block_size
            if np.array_equal(pages, self._pages[rows]):
                return
            self._pages[rows] = pages
        super().preprocess_state(input_batch, *others)

    def postprocess_state(self, *given: Any, **named: Any) -> None:
        if self._drafts:
            super().postprocess_state(*given, **named)
