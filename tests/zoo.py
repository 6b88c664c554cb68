"""Tiny, seeded, random-weight models of many families, with a small tokenizer of their own."""

import copy
from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

ROOT = Path(__file__).parents[1]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

CORE = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "max_position_embeddings": 512}
MHA = CORE | {"intermediate_size": 96}
GQA = MHA | {"num_key_value_heads": 2}
WIDE_HEADS = GQA | {"head_dim": 32}  # wide enough for the fused attention
ALTERNATING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA = GQA | ALTERNATING | {"head_dim": 16, "query_pre_attn_scalar": 16, "tie_word_embeddings": False}
MOE = GQA | {"num_experts_per_tok": 2}
QWEN_MOE = MOE | {"num_experts": 4, "moe_intermediate_size": 32}
ROUTED = MOE | {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
DELTA = {
    "head_dim": 16,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 48,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0 * i for i in range(1, 9)],
}
GPT = {"n_embd": 64, "n_layer": 4, "n_head": 4, "n_positions": 512}

ZOO = {  # name: (model type, config, the path that must serve it)
    "llama": ("llama", WIDE_HEADS, "tuned"),
    "llama_dynamic_ntk": (
        "llama",
        GQA
        | {
            "max_position_embeddings": 48,
            "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0},
        },
        "tuned",
    ),
    "mistral": ("mistral", WIDE_HEADS | {"sliding_window": 8}, "tuned"),
    "qwen2": ("qwen2", GQA | {"num_attention_heads": 2, "num_key_value_heads": 1}, "tuned"),
    "qwen3": ("qwen3", WIDE_HEADS, "tuned"),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}, "tuned"),
    "gemma3_text": ("gemma3_text", GEMMA, "tuned"),
    "gemma3": (
        "gemma3",
        {
            "text_config": GEMMA,
            "vision_config": VISION,
            "mm_tokens_per_image": 4,
            "boi_token_index": 3,
            "eoi_token_index": 4,
            "image_token_index": 5,
            "tie_word_embeddings": False,
        },
        "tuned",
    ),
    "phi": ("phi", GQA, "tuned"),
    "phi3_longrope": ("phi3", GQA | {"original_max_position_embeddings": 48, "rope_parameters": LONGROPE}, "tuned"),
    "olmo2": ("olmo2", GQA, "tuned"),
    "granite": (
        "granite",
        WIDE_HEADS | {"residual_multiplier": 0.5, "logits_scaling": 2.0, "attention_multiplier": 0.2},
        "tuned",
    ),
    "cohere": ("cohere", GQA | {"tie_word_embeddings": False, "logit_scale": 1.0}, "tuned"),
    "gpt2": ("gpt2", GPT, "tuned"),
    "gpt_neox": ("gpt_neox", MHA, "tuned"),
    "opt": ("opt", CORE | {"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.2}, "tuned"),
    "gptj": ("gptj", GPT | {"rotary_dim": 8}, "tuned"),
    "falcon": ("falcon", CORE, "tuned"),
    "bloom": ("bloom", {"hidden_size": 64, "n_layer": 4, "n_head": 4}, "general"),
    "mixtral": ("mixtral", MOE | {"num_local_experts": 4, "intermediate_size": 64}, "tuned"),
    "qwen2_moe": ("qwen2_moe", QWEN_MOE | {"shared_expert_intermediate_size": 48}, "tuned"),
    "granitemoe": ("granitemoe", MOE | {"num_local_experts": 4, "intermediate_size": 64}, "tuned"),
    "gpt_oss": (
        "gpt_oss",
        MOE
        | {
            "head_dim": 16,
            "num_local_experts": 4,
            "intermediate_size": 64,
            "sliding_window": 8,
            "max_position_embeddings": 131072,
        },
        "tuned",
    ),
    "deepseek_v3": ("deepseek_v3", ROUTED | LATENT, "tuned"),
    "llama4": (
        "llama4_text",
        MOE | {"head_dim": 16, "num_local_experts": 4, "intermediate_size_mlp": 96, "attention_chunk_size": 8},
        "general",
    ),
    "lfm2": (
        "lfm2",
        GQA | {"block_auto_adjust_ff_dim": False, "layer_types": ["conv", "full_attention"] * 2},
        "hybrid",
    ),
    "qwen3_5": ("qwen3_5_text", GQA | DELTA, "hybrid"),
    "jamba": (
        "jamba",
        MOE | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 8},
        "hybrid",
    ),
    "recurrent_gemma": ("recurrent_gemma", GQA | {"lru_width": 64, "tie_word_embeddings": False}, "general"),
}


@cache
def tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<pad>", "<s>", "</s>", "<unused1>", "<unused2>", "<unused3>", "<|system|>", "<|user|>", "<|assistant|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1000, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train([str(ROOT / "datasets" / name) for name in ("favours.txt", "questions.txt")], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=TEMPLATE
    )


def build(model_type, config, words):
    config = copy.deepcopy(config) | {"initializer_range": 0.2}
    ids = {f"{name}_token_id": getattr(words, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config.get("text_config", config).update(ids, vocab_size=len(words), initializer_range=0.2)
    auto = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(AutoConfig.for_model(model_type, **config), dtype=torch.float32)
    for name, parameter in model.named_parameters():  # zero biases and unit gains would hide mistakes
        if name.endswith("bias") or (parameter.ndim == 1 and "norm" in name):
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def save(name, folder, dtype=torch.float32, **options):
    build(*ZOO[name][:2], tokenizer()).to(dtype).save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def load(folder, dtype=torch.float32):
    """With plain `transformers`, as the independent reference."""
    multimodal = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    auto = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()


def generate_alone(model, prompt, max_new_tokens, beams=1):
    for module in model.modules():  # dynamic NTK remembers earlier calls, but forgets them on a short one
        if getattr(module, "rope_type", None) == "dynamic":
            module(torch.zeros(1), torch.zeros(1, 1, dtype=torch.long))
    inputs = torch.tensor([prompt])
    output = model.generate(
        inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=max_new_tokens, do_sample=False, num_beams=beams
    )
    tokens, ends = output[0, len(prompt) :].tolist(), model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    return tokens[: next((index for index, token in enumerate(tokens) if token in ends), len(tokens))]
