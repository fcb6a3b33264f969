"""A small config or two of each family that is unlike Llama. Sizes are awkward where nothing needs them round."""

from checkpoints import DEEPSEEK

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

HYBRID = {
    "num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR], "head_dim": 64, "linear_num_key_heads": 2,
    "linear_num_value_heads": 6, "linear_key_head_dim": 24, "linear_value_head_dim": 40,
}  # fmt: skip
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
QWEN_EXPERTS |= {"shared_expert_intermediate_size": 256}
GEMMA = {"head_dim": 32, "sliding_window": 20, "num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}
GEMMA4 = GEMMA | {"model_type": "gemma4_text", "global_head_dim": 64, "hidden_size_per_layer_input": 0}
GEMMA4 |= {"final_logit_softcapping": 3.0}

CONFIGS = {
    "qwen3_5_text": HYBRID,
    "qwen3_5_text, usual heads": HYBRID | {
        "head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "attention_bias": True,
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe_text": HYBRID | QWEN_EXPERTS,
    "qwen3_next": HYBRID | QWEN_EXPERTS | {
        "mlp_only_layers": [1], "norm_topk_prob": False, "shared_expert_intermediate_size": 72,
        "linear_conv_kernel_dim": 3, "rope_parameters": YARN | {"partial_rotary_factor": 0.25},
    },
    "gemma3_text": GEMMA | {
        "query_pre_attn_scalar": 42, "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4_text": GEMMA4 | {"global_head_dim": 512, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4_text, experts": GEMMA4 | {
        "enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 88,
    },
    "gemma4_text, shared": GEMMA4 | {
        "num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL], "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True, "hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": 260,
    },
    "mixtral": {"num_local_experts": 4, "sliding_window": 50},
    "qwen2_moe": QWEN_EXPERTS | {"use_sliding_window": True, "sliding_window": 30},
    "glm4_moe": {
        "head_dim": 48, "n_routed_experts": 8, "n_group": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 128,
        "routed_scaling_factor": 2.5, "attention_bias": True, "use_qk_norm": True,
    },
    "minimax_m2": {"head_dim": 64, "rotary_dim": 32, "num_local_experts": 6, "num_experts_per_tok": 3},
    "kimi_k2": DEEPSEEK | {"model_type": "kimi_k2", "n_group": 1, "topk_group": 1, "n_routed_experts": 12},
    "phi3": {"pad_token_id": None, "partial_rotary_factor": 0.75, "sliding_window": 47},
    "ministral3": {"head_dim": 32, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
    "olmo3": {"sliding_window": 20, "layer_types": [SLIDING, FULL], "rope_scaling": YARN},
    "granite": {
        "embedding_multiplier": 12, "attention_multiplier": 0.1, "residual_multiplier": 0.22, "logits_scaling": 8,
    },
    "smollm3": {"pad_token_id": None, "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 30},
}  # fmt: skip
CONFIGS = {name: {"model_type": name.partition(",")[0]} | config for name, config in CONFIGS.items()}

_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {
    "hidden_size": 64, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 128, "patch_size": 4,
    "num_position_embeddings": 16,
}  # fmt: skip
_GEMMA4_VISION = _VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64}
_GEMMA4_VISION |= {"default_output_length": 70}
_PIXTRAL_VISION = _VISION | {"head_dim": 16, "image_size": 64, "patch_size": 8}
_SECTIONS = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25}
_SECTIONS |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}

# A multimodal model's text config, and the rest of its own.
MULTIMODAL = {
    "qwen3_5": (CONFIGS["qwen3_5_text"] | {"rope_parameters": _SECTIONS}, {"vision_config": _QWEN_VISION}),
    "qwen3_5_moe": (CONFIGS["qwen3_5_moe_text"] | {"rope_parameters": _SECTIONS}, {"vision_config": _QWEN_VISION}),
    "gemma3": (
        CONFIGS["gemma3_text"],
        {"vision_config": _VISION | {"image_size": 32, "patch_size": 8}, "mm_tokens_per_image": 4},
    ),
    "gemma4": (
        CONFIGS["gemma4_text, shared"] | {"vocab_size_per_layer_input": 270, "use_bidirectional_attention": "vision"},
        {"vision_config": _GEMMA4_VISION},
    ),
    "mistral3": (CONFIGS["ministral3"], {"vision_config": _PIXTRAL_VISION, "tie_word_embeddings": False}),
    "kimi_k25": (
        CONFIGS["kimi_k2"],
        {"vision_config": _VISION, "projection_hidden_size": 32, "tie_word_embeddings": False},
    ),
}

# For those that are shown an image: its place in a prompt, the special tokens by their names in the tokenizer and in
# the config, and the processor's config.
PIXELS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN_PATCHES = PIXELS | {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
_QWEN_SIGHT = (
    "<|vision_start|><|image_pad|><|vision_end|>",
    {
        "<|vision_start|>": ("vision_start_token", "vision_start_token_id"),
        "<|vision_end|>": ("vision_end_token", "vision_end_token_id"),
        "<|image_pad|>": ("image_token", "image_token_id"),
        "<|video_pad|>": ("video_token", "video_token_id"),
    },
    {
        "image_processor": _QWEN_PATCHES | {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_processor": _QWEN_PATCHES | {"video_processor_type": "Qwen3VLVideoProcessor"},
    },
)
SIGHT = {
    "qwen3_5": _QWEN_SIGHT,
    "qwen3_5_moe": _QWEN_SIGHT,
    "gemma3": (
        "<start_of_image>",
        {
            "<start_of_image>": ("boi_token", "boi_token_index"),
            "<end_of_image>": ("eoi_token", "eoi_token_index"),
            "<image_soft_token>": ("image_token", "image_token_index"),
            **{"\n" * count: (f"lines_{count}",) * 2 for count in range(1, 5)},  # vLLM looks these up.
        },
        {
            "image_processor": PIXELS
            | {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
            "image_seq_length": 4,
        },
    ),
    "mistral3": (
        "[IMG]",
        {
            "[IMG]": ("image_token", "image_token_index"),
            "[IMG_BREAK]": ("image_break_token", "image_break_token_id"),
            "[IMG_END]": ("image_end_token", "image_end_token_id"),
        },
        {
            "image_processor": PIXELS | {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 64}},
            "patch_size": 8,
            "spatial_merge_size": 2,
        },
    ),
    "gemma4": (
        "<|image|>",
        {
            "<|image>": ("boi_token", "boi_token_id"),
            "<image|>": ("eoi_token", "eoi_token_id"),
            "<|image|>": ("image_token", "image_token_id"),
            "<|video|>": ("video_token", "video_token_id"),
            "<|audio>": ("boa_token", "boa_token_id"),
            "<audio|>": ("eoa_token", "eoa_token_index"),
            "<|audio|>": ("audio_token", "audio_token_id"),
        },
        {
            "image_processor": {
                "image_processor_type": "Gemma4ImageProcessor",
                "max_soft_tokens": 70,
                "do_rescale": True,
            },
            "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
        },
    ),
}
