"""A tiny random model of each kind of architecture, saved by stock transformers."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import tiny

TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
TEXT |= {"vocab_size": tiny.VOCABULARY, "num_hidden_layers": 2, "max_position_embeddings": 1024}
IDS = {"bos_token_id": tiny.BOS, "eos_token_id": tiny.END, "pad_token_id": tiny.EOS, "initializer_range": 0.1}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
AS_PUBLISHED = {"conv_dim": 64, "block_dim": 64, "tie_embedding": True}  # LFM2's files hold these, and vLLM reads them
MAMBA = {"hidden_size": 64, "num_heads": 4, "head_dim": 32, "n_groups": 1, "state_size": 8, "chunk_size": 8}
ROPE_IN_3D = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 3, "num_heads": 2, "out_hidden_size": 64}
PER_LAYER_INPUTS = {"vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 8}

# By model type: the settings of its text model, and those of its vision model if it has one.
FAMILIES = {
    "llama": (TEXT, None),
    "qwen3": (TEXT | {"tie_word_embeddings": True}, None),
    "phi3": (TEXT, None),
    "gpt2": ({"n_embd": 64, "n_head": 2, "n_layer": 2, **NO_DROPOUT, "vocab_size": tiny.VOCABULARY}, None),
    "gpt_neox": ({k: v for k, v in TEXT.items() if k not in ("num_key_value_heads", "head_dim")}, None),
    "qwen3_5_text": (TEXT | DELTA_NET, None),
    "lfm2": (
        TEXT | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False} | AS_PUBLISHED,
        None,
    ),
    "mamba2": (MAMBA | {"vocab_size": tiny.VOCABULARY, "num_hidden_layers": 2}, None),
    "qwen3_moe": (TEXT | EXPERTS, None),
    "qwen2_moe": (TEXT | EXPERTS | {"shared_expert_intermediate_size": 32}, None),
    "mixtral": (TEXT | {"num_local_experts": 4}, None),
    "gpt_oss": (TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4}, None),
    "qwen3_5": (TEXT | DELTA_NET, QWEN_VISION),
    "qwen3_vl": (TEXT | ROPE_IN_3D, QWEN_VISION | {"deepstack_visual_indexes": [1]}),
    "qwen3_vl_moe": (
        TEXT | ROPE_IN_3D | EXPERTS | {"moe_intermediate_size": 24},
        QWEN_VISION | {"deepstack_visual_indexes": [1]},
    ),
    "mistral3": (TEXT | {"model_type": "mistral"}, VISION | {"head_dim": 16, "image_size": 28}),
    "gemma3": (TEXT | {"sliding_window": 4}, VISION | {"image_size": 32, "patch_size": 2}),
    "gemma4": (
        TEXT | PER_LAYER_INPUTS | {"global_head_dim": 32, "sliding_window": 4, "final_logit_softcapping": 2.0},
        VISION | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    ),
}


def auto_class(family):
    return AutoModelForImageTextToText if FAMILIES[family][1] else AutoModelForCausalLM


def save(family, folder, **changes):
    text, vision = FAMILIES[family]
    text = text | IDS | changes
    config = AutoConfig.for_model(family, **({"text_config": text, "vision_config": vision} if vision else text))
    torch.manual_seed(0)
    model = auto_class(family).from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return Path(folder)


def stock(family, folder):
    model, loading = auto_class(family).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values()), loading
    return model.eval()
