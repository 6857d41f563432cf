"""A tiny checkpoint of each family that has a layout in Ollama, for make_layout_reference.py.

A tensor is given as its shape. Only the first three families have values, and are kept whole.
"""

from dataclasses import dataclass, field

import numpy as np

WIDTH, INNER, ROWS, EXPERTS = 32, 48, 128, 4
TOWER, PATCH = 16, 4
COMMON = {
    "vocab_size": ROWS,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500,
}
# Qwen-VL's largest size is that of its test image, which Puna would otherwise scale up.
PREPROCESSOR = {
    "size": {"shortest_edge": 64, "longest_edge": 160 * 96},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.4, 0.5],
}
QWEN_IMAGE_TOKENS = {151652: "<|vision_start|>", 151653: "<|vision_end|>", 151655: "<pad>"}
WINDOWED = ["sliding_attention", "full_attention"]


@dataclass
class Checkpoint:
    tokenizer: str
    config: dict
    tensors: dict
    image: tuple = ()  # a width and a height that neither program rescales
    # The first is for Puna and the second for Ollama, which may frame an image with other tokens.
    image_prompts: tuple = ("ab[img-0]c", "ab[img-0]c")
    # Ollama's runner has some ids of tokens in its code. Its copy gets these tokens' rows there.
    fixed_ids: dict = field(default_factory=dict)
    # These imitate published files that Ollama 0.24 runs, but no longer writes.
    keys: dict = field(default_factory=dict)
    names: dict = field(default_factory=dict)
    # Ollama is given these keys, where it would misread what its own converter wrote.
    ollamas_keys: dict = field(default_factory=dict)


def weights(prefix, **shapes):
    """A double underscore in a name stands for a dot."""
    return {f"{prefix}{name.replace('__', '.')}.weight": shape for name, shape in shapes.items()}


def biased(prefix, **shapes):
    plain = weights(prefix, **shapes)
    return plain | {name.removesuffix("weight") + "bias": (plain[name][0],) for name in plain}


def norms(prefix, *names, width=WIDTH):
    return weights(prefix, **dict.fromkeys(names, (width,)))


def mlp(prefix, inner=INNER, width=WIDTH, make=weights):
    return make(prefix, gate_proj=(inner, width), up_proj=(inner, width), down_proj=(width, inner))


def experts(prefix):
    return {k: v for n in range(EXPERTS) for k, v in mlp(f"{prefix}experts.{n}.", 24).items()}


def attention(prefix, head=16, heads=4, kv_heads=2, width=WIDTH, has_norms=False):
    keys, queries = (kv_heads * head, width), (heads * head, width)
    shapes = weights(prefix, q_proj=queries, k_proj=keys, v_proj=keys, o_proj=queries[::-1])
    return shapes | (norms(prefix, "q_norm", "k_norm", width=head) if has_norms else {})


def decoder(prefix, layers, layer, head="lm_head", width=WIDTH, rows=ROWS):
    """`layer` gives the tensors of one layer, from its prefix and its number."""
    shapes = weights(prefix, embed_tokens=(rows, width), norm=(width,))
    for n in range(layers):
        shapes |= layer(f"{prefix}layers.{n}.", n)
    return shapes | ({f"{head}.weight": (rows, width)} if head else {})


def two_norms(prefix, width=WIDTH):
    return norms(prefix, "input_layernorm", "post_attention_layernorm", width=width)


def four_norms(prefix):
    feedforward = norms(prefix, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    return two_norms(prefix) | feedforward


def qwen3_tower(deepstack):
    config = {"depth": 3, "hidden_size": TOWER, "num_heads": 2, "in_channels": 3}
    config |= {"patch_size": 16, "spatial_merge_size": 2, "deepstack_visual_indexes": deepstack}
    shapes = biased("model.visual.", patch_embed__proj=(TOWER, 3, 2, 16, 16))
    shapes |= weights("model.visual.", pos_embed=(2304, TOWER))
    for n in range(3):
        shapes |= biased(
            f"model.visual.blocks.{n}.",
            norm1=(TOWER,),
            norm2=(TOWER,),
            attn__qkv=(3 * TOWER, TOWER),
            attn__proj=(TOWER, TOWER),
            mlp__linear_fc1=(24, TOWER),
            mlp__linear_fc2=(TOWER, 24),
        )
    mergers = {f"deepstack_merger_list.{n}": 4 * TOWER for n in range(len(deepstack))}
    for name, norm in (mergers | {"merger": TOWER}).items():
        shapes |= biased(
            f"model.visual.{name}.",
            norm=(norm,),
            linear_fc1=(4 * TOWER, 4 * TOWER),
            linear_fc2=(WIDTH, 4 * TOWER),
        )
    return config, shapes


def qwen35(architecture, is_sparse):
    is_next = "Next" in architecture
    kinds = ["linear_attention", "linear_attention", "full_attention", "linear_attention"]

    def layer(prefix, n):
        shapes, mixer = two_norms(prefix), f"{prefix}linear_attn."
        if kinds[n] == "full_attention":
            shapes |= attention(f"{prefix}self_attn.", has_norms=True)
            shapes |= weights(f"{prefix}self_attn.", q_proj=(128, WIDTH))
        else:
            rows = {"qkvz": 192, "ba": 8} if is_next else {"qkv": 128, "z": 64, "a": 4, "b": 4}
            shapes |= weights(f"{mixer}in_proj_", **{k: (v, WIDTH) for k, v in rows.items()})
            shapes |= weights(mixer, conv1d=(128, 1, 4), norm=(16,), out_proj=(WIDTH, 64))
            shapes |= {f"{mixer}dt_bias": (4,), f"{mixer}A_log": (4,)}
        if not is_sparse:
            return shapes | mlp(f"{prefix}mlp.")
        shapes |= weights(f"{prefix}mlp.", gate=(EXPERTS, WIDTH), shared_expert_gate=(1, WIDTH))
        return shapes | experts(f"{prefix}mlp.") | mlp(f"{prefix}mlp.shared_expert.", 40)

    rope = {"mrope_interleaved": True, "mrope_section": [2, 1, 1], "rope_type": "default"}
    text = COMMON | {"num_hidden_layers": 4, "layer_types": kinds, "partial_rotary_factor": 0.5}
    text |= {"linear_conv_kernel_dim": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    if is_sparse:
        text |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
        text |= {"shared_expert_intermediate_size": 40}
    if is_next:
        return Checkpoint(
            "ascii",
            text | {"architectures": [architecture]},
            decoder("model.", 4, layer),
            ollamas_keys={"qwen35moe.ssm.v_head_reordered": False},
        )
    vision, tower = qwen3_tower([])
    config = {"architectures": [architecture], "vision_config": vision}
    config |= {"text_config": text | {"rope_parameters": rope}}
    config |= {"image_token_id": 3, "vision_start_token_id": 4, "vision_end_token_id": 5}
    shapes = decoder("model.language_model.", 4, layer) | tower | {"mtp.fc.weight": (WIDTH, 64)}
    return Checkpoint("ascii", config, shapes, image=(96, 160))


def qwen3_vl(is_sparse):
    def layer(prefix, _):
        shapes = two_norms(prefix) | attention(f"{prefix}self_attn.", 128, 2, 1, has_norms=True)
        if not is_sparse:
            return shapes | mlp(f"{prefix}mlp.")
        return shapes | {
            f"{prefix}mlp.gate.weight": (EXPERTS, WIDTH),
            f"{prefix}mlp.experts.gate_up_proj": (EXPERTS, WIDTH, 2 * 40),
            f"{prefix}mlp.experts.down_proj": (EXPERTS, 40, WIDTH),
        }

    text = COMMON | {"num_hidden_layers": 3, "head_dim": 128}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    if is_sparse:
        text |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "norm_topk_prob": True}
    vision, tower = qwen3_tower([1, 2])
    config = {"architectures": ["Qwen3VLForConditionalGeneration"]}
    config |= {"text_config": text, "vision_config": vision}
    shapes = decoder("model.language_model.", 3, layer) | tower
    return Checkpoint("ascii", config, shapes, image=(160, 96), fixed_ids=QWEN_IMAGE_TOKENS)


def qwen25_vl():
    width = 128  # Ollama rotates 128 values of a head, whatever its size.

    def layer(prefix, _):
        square = dict.fromkeys(("q_proj", "k_proj", "v_proj"), (width, width))
        shapes = biased(f"{prefix}self_attn.", **square) | mlp(f"{prefix}mlp.", width=width)
        return shapes | two_norms(prefix, width) | weights(prefix, self_attn__o_proj=(width, width))

    shapes = decoder("model.", 2, layer, width=width)
    shapes |= weights("visual.", patch_embed__proj=(TOWER, 3, 2, 14, 14), merger__ln_q=(TOWER,))
    shapes |= biased("visual.merger.", mlp__0=(4 * TOWER, 4 * TOWER), mlp__2=(width, 4 * TOWER))
    for block in (f"visual.blocks.{n}." for n in range(8)):
        shapes |= norms(block, "norm1", "norm2", width=TOWER)
        shapes |= biased(block, attn__qkv=(3 * TOWER, TOWER), attn__proj=(TOWER, TOWER))
        shapes |= mlp(f"{block}mlp.", 24, TOWER, biased)
    vision = {"depth": 8, "hidden_size": TOWER, "num_heads": 2, "in_chans": 3}
    config = COMMON | {"architectures": ["Qwen2_5_VLForConditionalGeneration"]}
    config |= {"hidden_size": width, "num_attention_heads": 1, "num_key_value_heads": 1}
    config |= {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
    config |= {"vision_config": vision | {"fullatt_block_indexes": [7]}}
    keys = {"qwen25vl.vision.max_pixels": 84 * 168}
    return Checkpoint("ascii", config, shapes, (84, 168), fixed_ids=QWEN_IMAGE_TOKENS, keys=keys)


def gemma4(is_sparse, window=1024):
    """The dense one has the small sizes' shared layers, and the other the large sizes' heads."""
    kinds = WINDOWED * 2 if not is_sparse else [WINDOWED[0], *WINDOWED]

    def layer(prefix, n):
        is_global = kinds[n] == "full_attention"
        kv_heads = 1 if is_global and is_sparse else 2
        shapes = attention(f"{prefix}self_attn.", 16 if is_global else 8, 4, kv_heads, WIDTH, True)
        shapes |= four_norms(prefix) | {f"{prefix}layer_scalar": (1,)}
        if not is_sparse:
            shapes |= mlp(f"{prefix}mlp.", INNER if n < 2 else 2 * INNER)
            shapes |= weights(prefix, per_layer_input_gate=(8, WIDTH))
            shapes |= weights(prefix, per_layer_projection=(WIDTH, 8))
            return shapes | norms(prefix, "post_per_layer_input_norm")
        if is_global:
            del shapes[f"{prefix}self_attn.v_proj.weight"]
        shapes |= norms(f"{prefix}post_feedforward_layernorm_", "1", "2")
        shapes |= norms(prefix, "pre_feedforward_layernorm_2") | mlp(f"{prefix}mlp.")
        return shapes | {
            f"{prefix}router.proj.weight": (EXPERTS, WIDTH),
            f"{prefix}router.scale": (WIDTH,),
            f"{prefix}router.per_expert_scale": (EXPERTS,),
            f"{prefix}experts.gate_up_proj": (EXPERTS, 2 * 24, WIDTH),
            f"{prefix}experts.down_proj": (EXPERTS, WIDTH, 24),
        }

    shapes = decoder("model.language_model.", len(kinds), layer, head="")
    rope = {"full_attention": {"rope_theta": 5000}, "sliding_attention": {"rope_theta": 50}}
    text = COMMON | {"num_hidden_layers": len(kinds), "layer_types": kinds}
    text |= {
        "sliding_window": window,
        "head_dim": 8,
        "global_head_dim": 16,
        "rope_parameters": rope,
    }
    block = "model.vision_tower.encoder.layers.0."
    shapes |= attention(f"{block}self_attn.", 16, 2, 2, has_norms=True) | four_norms(block)
    shapes |= mlp(f"{block}mlp.") | {
        "model.vision_tower.patch_embedder.input_proj.weight": (WIDTH, 3 * PATCH**2),
        "model.vision_tower.patch_embedder.position_embedding_table": (2, 64, WIDTH),
        "model.embed_vision.embedding_projection.weight": (WIDTH, WIDTH),
    }
    names = {}
    if is_sparse:
        text |= {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 2}
        text |= {"moe_intermediate_size": 24, "num_global_key_value_heads": 1}
        shapes |= {f"model.vision_tower.std_{name}": (WIDTH,) for name in ("bias", "scale")}
        names = {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}
    else:
        text |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        text |= {"hidden_size_per_layer_input": 8, "final_logit_softcapping": 10}
        shapes |= weights(
            "model.language_model.",
            embed_tokens_per_layer=(ROWS, 4 * 8),
            per_layer_model_projection=(4 * 8, WIDTH),
            per_layer_projection_norm=(8,),
        )
        shapes |= weights("model.embed_audio.", embedding_projection=(WIDTH, 8))
        limits = ("input_min", "input_max", "output_min", "output_max")
        shapes |= {f"{block}mlp.up_proj.{name}": (1,) for name in limits}
    vision = {"num_hidden_layers": 1, "hidden_size": WIDTH, "num_attention_heads": 2}
    config = {"architectures": ["Gemma4ForConditionalGeneration"], "text_config": text}
    config |= {"vision_config": vision | {"intermediate_size": INNER, "patch_size": PATCH}}
    # In Ollama 0.24 an image also attends to the text after it, which shows in a narrow window.
    image = (240, 168) if window > 280 else ()
    return Checkpoint("ascii-gemma", config, shapes, image=image, names=names)


def mistral3():
    def layer(prefix, _):
        return two_norms(prefix) | attention(f"{prefix}self_attn.") | mlp(f"{prefix}mlp.")

    shapes = decoder("language_model.model.", 2, layer, head="language_model.lm_head")
    shapes |= weights("vision_tower.", patch_conv=(TOWER, 3, PATCH, PATCH), ln_pre=(TOWER,))
    for block in (f"vision_tower.transformer.layers.{n}." for n in range(2)):
        shapes |= attention(f"{block}attention.", 8, 2, 2, TOWER)
        shapes |= mlp(f"{block}feed_forward.", 24, TOWER)
        shapes |= norms(block, "attention_norm", "ffn_norm", width=TOWER)
    shapes |= weights(
        "multi_modal_projector.",
        norm=(TOWER,),
        patch_merger__merging_layer=(TOWER, 4 * TOWER),
        linear_1=(WIDTH, TOWER),
        linear_2=(WIDTH, WIDTH),
    )
    rope = {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 32}
    rope |= {"beta_fast": 4, "beta_slow": 0.5, "mscale": 1, "mscale_all_dim": 1}
    vision = {"num_hidden_layers": 2, "hidden_size": TOWER, "intermediate_size": 24, "head_dim": 8}
    vision |= {"num_attention_heads": 2, "image_size": 64, "patch_size": PATCH, "num_channels": 3}
    config = {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "spatial_merge_size": 2,
        "text_config": COMMON | {"rope_parameters": rope | {"llama_4_scaling_beta": 0.3}},
        "vision_config": vision | {"rope_theta": 10000},
    }
    return Checkpoint("ascii", config, shapes, image=(24, 40))


def glm_flash():
    def layer(prefix, n):
        shapes = two_norms(prefix) | weights(
            f"{prefix}self_attn.",
            q_a_proj=(24, WIDTH),
            q_a_layernorm=(24,),
            q_b_proj=(4 * (12 + 8), 24),
            kv_a_proj_with_mqa=(40 + 8, WIDTH),
            kv_a_layernorm=(40,),
            kv_b_proj=(4 * (12 + 16), 40),
            o_proj=(WIDTH, 4 * 16),
        )
        if n == 0:
            return shapes | mlp(f"{prefix}mlp.")
        shapes |= experts(f"{prefix}mlp.") | mlp(f"{prefix}mlp.shared_experts.", 24)
        shapes |= {f"{prefix}mlp.gate.e_score_correction_bias": (EXPERTS,)}
        return shapes | weights(f"{prefix}mlp.", gate=(EXPERTS, WIDTH))

    config = COMMON | {"architectures": ["Glm4MoeLiteForCausalLM"], "num_key_value_heads": 4}
    config |= {"qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 16}
    config |= {"kv_lora_rank": 40, "q_lora_rank": 24, "first_k_dense_replace": 1}
    config |= {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "moe_intermediate_size": 24}
    config |= {"num_experts_per_tok": 2, "norm_topk_prob": True, "routed_scaling_factor": 1.8}
    return Checkpoint("ascii", config, decoder("model.", 2, layer))


def glm_ocr():
    def layer(prefix, _):
        shapes = two_norms(prefix) | norms(prefix, "post_self_attn_layernorm", "post_mlp_layernorm")
        fused = weights(f"{prefix}mlp.", gate_up_proj=(2 * INNER, WIDTH), down_proj=(WIDTH, INNER))
        return shapes | attention(f"{prefix}self_attn.") | fused

    tower = "model.visual."
    shapes = decoder("model.language_model.", 2, layer) | mlp(f"{tower}merger.")
    shapes |= biased(tower, patch_embed__proj=(TOWER, 3, 2, PATCH, PATCH))
    shapes |= biased(tower, downsample=(WIDTH, TOWER, 2, 2), merger__post_projection_norm=(WIDTH,))
    shapes |= weights(tower, post_layernorm=(TOWER,), merger__proj=(WIDTH, WIDTH))
    for block in (f"{tower}blocks.{n}." for n in range(2)):
        shapes |= norms(block, "norm1", "norm2", width=TOWER)
        shapes |= norms(f"{block}attn.", "q_norm", "k_norm", width=8)
        shapes |= biased(block, attn__qkv=(3 * TOWER, TOWER), attn__proj=(TOWER, TOWER))
        shapes |= mlp(f"{block}mlp.", 24, TOWER, biased)
    vision = {"depth": 2, "hidden_size": TOWER, "intermediate_size": 24, "num_heads": 2}
    config = {
        "architectures": ["GlmOcrForConditionalGeneration"],
        "text_config": COMMON | {"rope_parameters": {"mrope_section": [2, 3, 3]}},
        "vision_config": vision | {"patch_size": PATCH, "out_hidden_size": WIDTH},
    }
    config |= {"image_token_id": 3, "image_start_token_id": 8, "image_end_token_id": 9}
    return Checkpoint("ascii", config, shapes, image=(40, 24))


def olmo3():
    def layer(prefix, _):
        shapes = attention(f"{prefix}self_attn.", 8) | mlp(f"{prefix}mlp.")
        shapes |= weights(f"{prefix}self_attn.", q_norm=(32,), k_norm=(16,))
        return shapes | norms(prefix, "post_attention_layernorm", "post_feedforward_layernorm")

    rope = {"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 512}
    config = COMMON | {"architectures": ["Olmo3ForCausalLM"], "layer_types": WINDOWED}
    config |= {"sliding_window": 16, "rope_scaling": rope | {"attention_factor": 1.2079}}
    return Checkpoint("ascii", config, decoder("model.", 2, layer))


def lfm2():
    def layer(prefix, n):
        shapes = norms(prefix, "operator_norm", "ffn_norm")
        wide = (INNER, WIDTH)
        shapes |= weights(f"{prefix}feed_forward.", w1=wide, w2=wide[::-1], w3=wide)
        if n == 0:
            convolution = {"conv": (WIDTH, 1, 3), "in_proj": (96, WIDTH), "out_proj": (32, WIDTH)}
            return shapes | weights(f"{prefix}conv.", **convolution)
        plain = attention(f"{prefix}self_attn.", 8)
        shapes |= {name.replace("o_proj", "out_proj"): shape for name, shape in plain.items()}
        return shapes | norms(f"{prefix}self_attn.", "q_layernorm", "k_layernorm", width=8)

    shapes = decoder("model.", 2, layer, head="")
    shapes["model.embedding_norm.weight"] = shapes.pop("model.norm.weight")
    config = COMMON | {"architectures": ["Lfm2ForCausalLM"], "norm_eps": 1e-5, "conv_L_cache": 3}
    config |= {"layer_types": ["conv", "full_attention"]}
    keys = {"lfm2.feed_forward_length": 72, "tokenizer.ggml.pre": "default"}
    names, repaired = {"token_embd_norm": "output_norm"}, {"tokenizer.ggml.pre": "lfm2"}
    return Checkpoint("ascii", config, shapes, keys=keys, names=names, ollamas_keys=repaired)


def laguna():
    def layer(prefix, n):
        shapes = two_norms(prefix) | attention(f"{prefix}self_attn.", 16, 4 + 2 * n, has_norms=True)
        shapes |= weights(f"{prefix}self_attn.", g_proj=(4 + 2 * n, WIDTH))
        if n == 0:
            return shapes | mlp(f"{prefix}mlp.")
        shapes |= experts(f"{prefix}mlp.") | mlp(f"{prefix}mlp.shared_expert.", 40)
        shapes |= {f"{prefix}mlp.experts.e_score_correction_bias": (EXPERTS,)}
        return shapes | weights(f"{prefix}mlp.", gate=(EXPERTS, WIDTH))

    rope = {"rope_type": "yarn", "rope_theta": 5000, "factor": 8, "partial_rotary_factor": 0.5}
    rope |= {"original_max_position_embeddings": 512, "beta_fast": 64, "beta_slow": 1}
    config = COMMON | {"architectures": ["LagunaForCausalLM"], "gating": "per-head"}
    config |= {"layer_types": WINDOWED[::-1], "sliding_window": 16, "mlp_only_layers": [0]}
    config |= {"num_attention_heads_per_layer": [4, 6], "rope_parameters": rope}
    config |= {"swa_rope_parameters": {"rope_theta": 50, "partial_rotary_factor": 1}}
    config |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    config |= {"shared_expert_intermediate_size": 40, "moe_routed_scaling_factor": 2.5}
    return Checkpoint("ascii", config, decoder("model.", 2, layer))


def nemotron(is_omni):
    shapes = weights("backbone.", embeddings=(ROWS, WIDTH), norm_f=(WIDTH,))
    shapes |= weights("", lm_head=(ROWS, WIDTH)) | attention("backbone.layers.1.mixer.")
    shapes |= norms("backbone.layers.", "0__norm", "1__norm", "2__norm")
    mamba, sparse = "backbone.layers.0.mixer.", "backbone.layers.2.mixer."
    shapes |= weights(mamba, in_proj=(196, WIDTH), out_proj=(WIDTH, 64), norm=(64,))
    shapes |= biased(mamba, conv1d=(128, 1, 4)) | {
        mamba + n: (4,) for n in ("dt_bias", "A_log", "D")
    }
    latent = WIDTH if is_omni else 16
    for n in range(EXPERTS):
        shapes |= weights(f"{sparse}experts.{n}.", up_proj=(24, latent), down_proj=(latent, 24))
    shapes |= weights(f"{sparse}shared_experts.", up_proj=(40, WIDTH), down_proj=(WIDTH, 40))
    shapes |= weights(sparse, gate=(EXPERTS, WIDTH))
    shapes |= {f"{sparse}gate.e_score_correction_bias": (EXPERTS,)}
    text = COMMON | {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E", "conv_kernel": 4}
    text |= {"ssm_state_size": 16, "mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2}
    text |= {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "num_experts_per_tok": 2}
    text |= {"moe_intermediate_size": 24, "moe_shared_expert_intermediate_size": 40}
    text |= {"norm_topk_prob": True, "routed_scaling_factor": 2.5}
    if not is_omni:
        shapes |= weights(sparse, fc1_latent_proj=(16, WIDTH), fc2_latent_proj=(WIDTH, 16))
        return Checkpoint("ascii", text | {"architectures": ["NemotronHForCausalLM"]}, shapes)
    shapes = {f"language_model.{name}": shape for name, shape in shapes.items()}
    tower = "vision_model.radio_model.model."
    shapes |= weights(tower, patch_generator__embedder=(TOWER, 3 * PATCH**2))
    shapes |= {f"{tower}patch_generator.pos_embed": (1, 36, TOWER)}
    shapes |= {f"{tower}patch_generator.cls_token.token": (3, TOWER)}
    shapes |= weights("mlp1.", **{"0": (4 * TOWER,), "1": (40, 4 * TOWER), "3": (WIDTH, 40)})
    block = f"{tower}blocks.0."
    shapes |= biased(block, norm1=(TOWER,), attn__qkv=(3 * TOWER, TOWER), attn__proj=(TOWER, TOWER))
    shapes |= biased(block, norm2=(TOWER,), mlp__fc1=(24, TOWER), mlp__fc2=(TOWER, 24))
    config = {"architectures": ["NemotronH_Nano_Omni_Reasoning_V3"], "llm_config": text}
    config |= {"img_context_token_id": 3, "downsample_ratio": 0.5}
    # Ollama's converter gives every tower the published sizes.
    sizes = {"block_count": 1, "embedding_length": TOWER, "feed_forward_length": 24}
    sizes |= {"attention.head_count": 2, "patch_size": PATCH, "image_size": 24}
    sizes |= {"min_num_patches": 36, "max_num_patches": 36}
    keys = {f"nemotron_h_omni.vision.{key}": size for key, size in sizes.items()}
    return Checkpoint("ascii", config, shapes, image=(24, 24), keys=keys)


def llama4():
    width = 128  # Ollama takes a head to be 128 wide, and all heads to be as wide as the model.
    many = 128  # as in Maverick, because Ollama 0.24 normalises Scout's queries in too many layers

    def layer(prefix, n):
        shapes = two_norms(prefix, width) | attention(f"{prefix}self_attn.", 128, 1, 1, width)
        prefix += "feed_forward."
        if n % 2 == 0:
            return shapes | mlp(prefix, width=width)
        shapes |= mlp(f"{prefix}shared_expert.", 8, width) | weights(prefix, router=(many, width))
        shapes |= {f"{prefix}experts.gate_up_proj": (many, width, 2 * 8)}
        return shapes | {f"{prefix}experts.down_proj": (many, 8, width)}

    tower, block = "vision_model.", "vision_model.model.layers.0."
    shapes = decoder("language_model.model.", 4, layer, head="language_model.lm_head", width=width)
    shapes |= {f"{tower}class_embedding": (TOWER,), f"{tower}positional_embedding_vlm": (37, TOWER)}
    shapes |= weights(tower, patch_embedding__linear=(TOWER, 3 * PATCH**2))
    shapes |= weights(f"{tower}vision_adapter.mlp.", fc1=(40, 4 * TOWER), fc2=(40, 40))
    shapes |= weights("multi_modal_projector.", linear_1=(width, 40))
    shapes |= biased(tower, layernorm_pre=(TOWER,), layernorm_post=(TOWER,))
    shapes |= biased(block, input_layernorm=(TOWER,), post_attention_layernorm=(TOWER,))
    shapes |= biased(f"{block}self_attn.", **{f"{n}_proj": (TOWER, TOWER) for n in "qkvo"})
    shapes |= biased(f"{block}mlp.", fc1=(24, TOWER), fc2=(TOWER, 24))
    text = COMMON | {"num_hidden_layers": 4, "num_attention_heads": 1, "num_key_value_heads": 1}
    text |= {
        "hidden_size": width,
        "head_dim": 128,
        "intermediate_size": 8,
        "intermediate_size_mlp": INNER,
    }
    text |= {"num_local_experts": many, "num_experts_per_tok": 1, "use_qk_norm": False}
    text |= {"interleave_moe_layer_step": 2, "attention_chunk_size": 8192}
    vision = {"num_hidden_layers": 1, "hidden_size": TOWER, "intermediate_size": 24}
    vision |= {"num_attention_heads": 2, "image_size": 24, "patch_size": PATCH}
    vision |= {"rope_theta": 10000, "norm_eps": 1e-5, "pixel_shuffle_ratio": 0.5}
    config = {"architectures": ["Llama4ForConditionalGeneration"]}
    return Checkpoint("ascii", config | {"text_config": text, "vision_config": vision}, shapes)


def deepseek_ocr():
    def layer(prefix, n):
        shapes = two_norms(prefix) | attention(f"{prefix}self_attn.", 8, 4, 4)
        if n == 0:
            return shapes | mlp(f"{prefix}mlp.")
        shapes |= experts(f"{prefix}mlp.") | mlp(f"{prefix}mlp.shared_experts.", 2 * 24)
        return shapes | weights(f"{prefix}mlp.", gate=(EXPERTS, WIDTH))

    text = COMMON | {"num_key_value_heads": 4, "first_k_dense_replace": 1}
    text |= {"n_routed_experts": EXPERTS, "n_shared_experts": 2, "num_experts_per_tok": 2}
    config = {"architectures": ["DeepseekOCRForCausalLM"], "language_config": text}
    shapes, sam, clip = decoder("model.", 2, layer), "model.sam_model.", "model.vision_model."
    shapes |= biased(sam, patch_embed__proj=(8, 3, 16, 16), neck__1=(8,), neck__3=(8,))
    shapes |= weights(sam, neck__0=(8, 8, 1, 1), neck__2=(8, 8, 3, 3))
    shapes |= weights(sam, net_2=(8, 8, 3, 3), net_3=(TOWER, 8, 3, 3))
    shapes |= {f"{sam}pos_embed": (1, 64, 64, 8), f"{clip}embeddings.class_embedding": (TOWER,)}
    for n, distances in enumerate((27, 27, 127)):  # The third layer's attention is global.
        block = f"{sam}blocks.{n}."
        shapes |= biased(block, norm1=(8,), attn__qkv=(24, 8), attn__proj=(8, 8))
        shapes |= biased(block, norm2=(8,), mlp__lin1=(12, 8), mlp__lin2=(8, 12))
        shapes |= {f"{block}attn.rel_pos_{axis}": (distances, 8) for axis in "hw"}
    shapes |= weights(clip, embeddings__patch_embedding=(TOWER, 3, 14, 14))
    shapes |= weights(clip, embeddings__position_embedding=(257, TOWER))
    shapes |= biased(clip, pre_layrnorm=(TOWER,))
    block = f"{clip}transformer.layers.0."
    shapes |= biased(block, layer_norm1=(TOWER,), layer_norm2=(TOWER,))
    shapes |= biased(f"{block}self_attn.", qkv_proj=(3 * TOWER, TOWER), out_proj=(TOWER, TOWER))
    shapes |= biased(block, mlp__fc1=(24, TOWER), mlp__fc2=(TOWER, 24))
    shapes |= biased("model.projector.", layers=(WIDTH, 2 * TOWER))
    shapes |= {"model.image_newline": (WIDTH,), "model.view_seperator": (WIDTH,)}
    towers = {
        "clip-l-14-224": {
            "layers": 1,
            "width": TOWER,
            "heads": 2,
            "image_size": 224,
            "patch_size": 14,
        },
        "sam_vit_b": {"layers": 3, "width": 8, "heads": 1, "global_attn_indexes": [2, 5, 8, 11]},
    }
    return Checkpoint("ascii", config | {"vision_config": {"width": towers}}, shapes)


def gemma3n():
    """llama.cpp has most of the real model's numbers in its code, so this one keeps them."""
    layers, rows, model = 25, 266, "model.language_model."

    def layer(prefix, _):
        shapes = four_norms(prefix) | attention(f"{prefix}self_attn.", 8, has_norms=True)
        shapes |= norms(prefix, "post_per_layer_input_norm", "altup__router_norm")
        shapes |= norms(prefix, "laurel__post_laurel_norm") | mlp(f"{prefix}mlp.", 2048)
        shapes |= weights(prefix, per_layer_input_gate=(256, 32), per_layer_projection=(32, 256))
        shapes |= weights(f"{prefix}laurel.", linear_left=(64, WIDTH), linear_right=(WIDTH, 64))
        shapes |= weights(f"{prefix}altup.", modality_router=(4, WIDTH))
        shapes |= weights(f"{prefix}altup.", prediction_coefs=(16, 4), correction_coefs=(4, 4))
        return shapes | {f"{prefix}altup.correct_output_scale": (WIDTH,)}

    shapes = decoder(model, layers, layer, head="", rows=rows) | weights(
        model,
        embed_tokens_per_layer=(rows, layers * 256),
        per_layer_model_projection=(layers * 256, WIDTH),
        per_layer_projection_norm=(256,),
    )
    for name in ("altup_projections", "altup_unembed_projections"):
        shapes |= {f"{model}{name}.{n}.weight": (WIDTH, WIDTH) for n in range(3)}
    text = COMMON | {"num_hidden_layers": layers, "num_kv_shared_layers": 5, "vocab_size": rows}
    text |= {"layer_types": [WINDOWED[n % 5 == 4] for n in range(layers)], "sliding_window": 16}
    text |= {"activation_sparsity_pattern": [0.95 * (n < 10) for n in range(layers)]}
    text |= {"altup_num_inputs": 4, "altup_correct_scale": True, "head_dim": 8}
    text |= {"hidden_size_per_layer_input": 256, "rope_local_base_freq": 50}
    text |= {"intermediate_size": 2048}  # The programs' deviations divide by n and by n - 1.
    config = {"architectures": ["Gemma3nForConditionalGeneration"], "text_config": text}
    return Checkpoint("sentencepiece", config, shapes)


def gemma3_vision():
    def layer(prefix, _):
        shapes = attention(f"{prefix}self_attn.", 4, 8, 4, has_norms=True)
        return shapes | four_norms(prefix) | mlp(f"{prefix}mlp.")

    tower, block = "vision_tower.vision_model.", "vision_tower.vision_model.encoder.layers.0."
    shapes = decoder("language_model.model.", 2, layer, head="output")
    shapes |= biased(tower, embeddings__patch_embedding=(TOWER, 3, 2, 2), post_layernorm=(TOWER,))
    shapes |= weights(tower, embeddings__position_embedding=(256, TOWER))
    shapes |= biased(block, layer_norm1=(TOWER,), layer_norm2=(TOWER,))
    shapes |= biased(block, mlp__fc1=(24, TOWER), mlp__fc2=(TOWER, 24))
    shapes |= biased(f"{block}self_attn.", **{f"{n}_proj": (TOWER, TOWER) for n in (*"qkv", "out")})
    shapes |= weights("multi_modal_projector.", mm_soft_emb_norm=(TOWER,))
    shapes |= {"multi_modal_projector.mm_input_projection_weight": (TOWER, WIDTH)}
    vision = {"num_hidden_layers": 1, "hidden_size": TOWER, "intermediate_size": 24}
    config = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "mm_tokens_per_image": 256,
        "text_config": COMMON | {"head_dim": 4, "sliding_window": 1024},
        "vision_config": vision | {"num_attention_heads": 2, "image_size": 32, "patch_size": 2},
    }
    return Checkpoint(
        "ascii",
        config,
        shapes,
        image=(32, 32),
        image_prompts=("ab{[img-0]{", "ab[img-0]"),  # Ollama adds the token 108, which is "{" here.
        fixed_ids={255999: "<start_of_image>", 256000: "<end_of_image>"},
        keys={"tokenizer.ggml.pre": "gpt-2", "tokenizer.ggml.add_bos_token": False}
        | {"gemma3.attention.head_count": 8, "gemma3.attention.head_count_kv": 4},
    )


def embedding_gemma():
    """Ollama 0.24 runs this family but cannot convert it, so it is made from a gemma3."""

    def layer(prefix, _):
        shapes = attention(f"{prefix}self_attn.", has_norms=True)
        return shapes | four_norms(prefix) | mlp(f"{prefix}mlp.")

    shapes = decoder("model.", 6, layer, head="", rows=266)
    shapes |= {"dense.0.weight": (INNER, WIDTH), "dense.1.weight": (WIDTH, INNER)}
    config = COMMON | {"architectures": ["Gemma3ForCausalLM"], "num_hidden_layers": 6}
    config |= {"vocab_size": 266, "sliding_window": 512, "rope_local_base_freq": 50}
    keys = {"gemma3.pooling_type": 1, "gemma3.rope.freq_base": 1e6}
    return Checkpoint("sentencepiece", config, shapes, keys=keys)


dice = np.random.default_rng(0)


def matrix(*shape):
    return dice.standard_normal(shape) / np.sqrt(shape[-1])


def near(value, *shape):
    return value + 0.1 * dice.standard_normal(shape)


def gemma3_text(layers, width, heads, kv_heads, head, rows):
    yield "model.embed_tokens.weight", 2 * matrix(rows, width)
    yield "model.norm.weight", near(0, width)
    for block in (f"model.layers.{layer}" for layer in range(layers)):
        for name, size in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            yield f"{block}.self_attn.{name}_proj.weight", matrix(size * head, width)
        yield f"{block}.self_attn.o_proj.weight", matrix(width, heads * head)
        for name in ("q_norm", "k_norm"):
            yield f"{block}.self_attn.{name}.weight", near(0.3, head)
        for name in ("gate", "up", "down"):
            yield f"{block}.mlp.{name}_proj.weight", matrix(width, width)
        for name, offset in (
            ("input", 0),
            ("pre_feedforward", 0),
            ("post_attention", -0.2),
            ("post_feedforward", -0.6),
        ):
            yield f"{block}.{name}_layernorm.weight", near(offset, width)


def gemma3_1b():
    """As many layers as the real one, and its wrong soft cap."""
    config = {
        "architectures": ["Gemma3ForCausalLM"],
        "num_hidden_layers": 26,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "max_position_embeddings": 32768,
        "sliding_window": 16,
        "sliding_window_pattern": 6,
        "rms_norm_eps": 1e-6,
        "rope_theta": 5000,
        "rope_local_base_freq": 50,
        "final_logit_softcapping": 3,
    }
    return Checkpoint("sentencepiece", config, dict(gemma3_text(26, 16, 2, 1, 8, rows=266)))


def gemma3_4b():
    """With as many layers as the real one, a vision tower, and a token that has no row."""
    text = {"num_hidden_layers": 34, "hidden_size": 16, "intermediate_size": 16, "head_dim": 4}
    vision = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8}
    config = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "mm_tokens_per_image": 256,
        "text_config": text | {"sliding_window": 16},
        "vision_config": vision | {"num_attention_heads": 1, "image_size": 32, "patch_size": 2},
    }
    tensors = {f"language_model.{k}": v for k, v in gemma3_text(34, 16, 8, 4, 4, rows=266)}
    tower = "vision_tower.vision_model"
    tensors |= {
        f"{tower}.embeddings.patch_embedding.weight": matrix(8, 3, 2, 2),
        f"{tower}.embeddings.patch_embedding.bias": near(0, 8),
        f"{tower}.embeddings.position_embedding.weight": matrix(256, 8),
        "multi_modal_projector.mm_input_projection_weight": matrix(8, 16),
        "multi_modal_projector.mm_soft_emb_norm.weight": near(0, 8),
    }
    layer = f"{tower}.encoder.layers.0"
    attention = (f"{layer}.self_attn.{name}_proj" for name in ("q", "k", "v", "out"))
    for name in (*attention, f"{layer}.mlp.fc1", f"{layer}.mlp.fc2"):
        tensors |= {f"{name}.weight": matrix(8, 8), f"{name}.bias": near(0, 8)}
    for name in (f"{layer}.layer_norm1", f"{layer}.layer_norm2", f"{tower}.post_layernorm"):
        tensors |= {f"{name}.weight": near(1, 8), f"{name}.bias": near(0, 8)}
    return Checkpoint("sentencepiece", config, tensors)


def gpt_oss():
    width, inner, experts, rows = 32, 64, 4, 269
    config = {
        "architectures": ["GptOssForCausalLM"],
        "vocab_size": rows,
        "num_hidden_layers": 2,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "num_local_experts": experts,
        "experts_per_token": 2,
        "max_position_embeddings": 131072,
        "initial_context_length": 4096,
        "rope_theta": 150000,
        "rope_scaling": {"factor": 32},
        "sliding_window": 16,
    }
    tensors = {
        "model.embed_tokens.weight": 4 * matrix(rows, width),
        "lm_head.weight": 2 * matrix(rows, width),
        "model.norm.weight": near(1, width),
    }
    for block in ("model.layers.0", "model.layers.1"):
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{block}.{name}.weight"] = near(1, width)
        tensors[f"{block}.self_attn.sinks"] = near(2, 4)
        for name, shape in (
            ("self_attn.q_proj", (64, width)),
            ("self_attn.k_proj", (32, width)),
            ("self_attn.v_proj", (32, width)),
            ("self_attn.o_proj", (width, 64)),
            ("mlp.router", (experts, width)),
        ):
            tensors[f"{block}.{name}.weight"] = matrix(*shape)
            tensors[f"{block}.{name}.bias"] = near(0, shape[0])
        for name, outputs, inputs in (("gate_up", 2 * inner, width), ("down", width, inner)):
            name, blocks = f"{block}.mlp.experts.{name}_proj", (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = dice.integers(0, 256, (*blocks, 16), np.uint8)
            tensors[f"{name}_scales"] = dice.integers(122, 124, blocks, np.uint8)
            tensors[f"{name}_bias"] = near(0, experts, outputs)
    return Checkpoint("byte-level", config, tensors)


CHECKPOINTS = {
    "gemma3-1b": gemma3_1b(),
    "gemma3-4b": gemma3_4b(),
    "gpt-oss": gpt_oss(),
    "gemma3-vision": gemma3_vision(),
    "qwen3.5": qwen35("Qwen3_5ForConditionalGeneration", is_sparse=False),
    "qwen3.5-moe": qwen35("Qwen3_5MoeForConditionalGeneration", is_sparse=True),
    "qwen3-next": qwen35("Qwen3NextForCausalLM", is_sparse=True),
    "qwen3-vl": qwen3_vl(is_sparse=False),
    "qwen3-vl-moe": qwen3_vl(is_sparse=True),
    "qwen2.5vl": qwen25_vl(),
    "gemma4": gemma4(is_sparse=False),
    "gemma4-moe": gemma4(is_sparse=True),
    "gemma4-window": gemma4(is_sparse=False, window=16),
    "mistral3": mistral3(),
    "glm-4.7-flash": glm_flash(),
    "glm-ocr": glm_ocr(),
    "embeddinggemma": embedding_gemma(),
    "gemma3n": gemma3n(),
    "olmo3": olmo3(),
    "lfm2": lfm2(),
    "laguna": laguna(),
    "nemotron-3-super": nemotron(is_omni=False),
    "nemotron3": nemotron(is_omni=True),
    "llama4": llama4(),
    "deepseek-ocr": deepseek_ocr(),
}
