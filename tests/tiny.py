"""Tiny random models of the real classes, each saved with its real processor class."""

import json

import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from vlm_hf.sample import scenes

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CORPUS = [text for scene in scenes() for text in scene.captions() + [" ".join(pair) for pair in scene.questions()]]
CORPUS += ["User: Assistant: user assistant model system USER: ASSISTANT: Question: Answer: Describe this image"] * 9
# Weights large enough that a wrong position or mask shows in the loss.
TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"initializer_range": 0.2}
LLAMA = TEXT | {"num_key_value_heads": 1}
VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
VISION |= {"image_size": 32, "patch_size": 8}
TILE = {"height": 32, "width": 32}
GRIDS = [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]


def byte_bpe(special=(), kind=tf.Qwen2Tokenizer, **options):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    learner.train_from_iterator(CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    tokenizer = kind(**_learned(learner, ["<|endoftext|>"]), **options)
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def sentencepiece(special=(), kind=tf.LlamaTokenizer, controls=("<unk>", "<s>", "</s>"), **options):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(CORPUS, trainers.BpeTrainer(show_progress=False))
    first = [*controls, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = kind(**_learned(learner, first), add_bos_token=True, **options)
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def _learned(learner, first):
    model = json.loads(learner.to_str())["model"]
    vocab = {token: number for number, token in enumerate([*first, *model["vocab"]])}
    return {"vocab": vocab, "merges": [tuple(merge) for merge in model["merges"]]}


def content(image):
    """Jinja for one message's parts."""
    return (
        "{% for p in m.content %}{% if p.type == 'image' %}" + image + "{% else %}{{ p.text }}{% endif %}{% endfor %}"
    )


def chatml(image):
    turn = "<|im_start|>{{ m.role }}\n" + content(image) + "<|im_end|>\n"
    return (
        "{% for m in messages %}"
        + turn
        + "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def chatml_tokenizer(*special, **options):
    return byte_bpe(["<|im_start|>", *special], eos_token="<|im_end|>", **options)


def words(tokenizer):
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    return {"vocab_size": len(tokenizer), **ids}


def smolvlm():
    """SmolVLM's own tokenizer and template."""
    processor = tf.AutoProcessor.from_pretrained(SMOLVLM, image_seq_len=4)
    processor.image_processor.size, processor.image_processor.max_image_size = (
        {"longest_edge": 64},
        {"longest_edge": 32},
    )
    text = tf.LlamaConfig(**LLAMA, **words(processor.tokenizer))
    config = tf.Idefics3Config(
        text_config=text, vision_config=VISION, scale_factor=2, image_token_id=49190, pad_token_id=2
    )
    return tf.Idefics3ForConditionalGeneration(config), processor


def _clip_processor():
    return tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=TILE)


def _llava(text_config, tokenizer, template):
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = tf.LlavaProcessor(_clip_processor(), tokenizer, chat_template=template, **options)
    vision = tf.CLIPVisionConfig(**VISION)
    config = tf.LlavaConfig(text_config=text_config, vision_config=vision, image_token_index=processor.image_token_id)
    return tf.LlavaForConditionalGeneration(config), processor


# Like LLaVA-1.5's, this template closes an answer with a space and no end token.
OPEN_ENDED = "{% for m in messages %}{{ m.role | upper }}: " + content("<image>\n") + " {% endfor %}"
OPEN_ENDED += "{% if add_generation_prompt %}ASSISTANT:{% endif %}"


def llava():
    tokenizer = sentencepiece(["<image>"])
    return _llava(tf.LlamaConfig(**LLAMA, **words(tokenizer)), tokenizer, OPEN_ENDED)


def convolutional():
    """A LLaVA on LFM2, whose convolutions ignore masks."""
    tokenizer = chatml_tokenizer("<image>")
    text = tf.Lfm2Config(
        **LLAMA, **words(tokenizer), layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False
    )
    return _llava(text, tokenizer, chatml("<image>"))


def unknown_family():
    """AyaVision, for which there is no family file."""
    special = ["<image>", "<|START_OF_IMG|>", "<|END_OF_IMG|>", "<|IMG_PATCH|>", "<|IMG_LINE_BREAK|>"]
    tokenizer = chatml_tokenizer(*special)
    resizer = tf.GotOcr2ImageProcessor(size=TILE, max_patches=4)
    processor = tf.AyaVisionProcessor(resizer, tokenizer, patch_size=16, img_size=32, chat_template=chatml("<image>"))
    text = tf.Cohere2Config(**LLAMA, **words(tokenizer), logit_scale=1.0)
    config = tf.AyaVisionConfig(
        text_config=text,
        vision_config=tf.SiglipVisionConfig(**VISION, vision_use_head=False),
        image_token_index=tokenizer.convert_tokens_to_ids("<|IMG_PATCH|>"),
    )
    return tf.AyaVisionForConditionalGeneration(config), processor


def llava_next():
    """With Mistral, whose every layer slides."""
    tokenizer = sentencepiece(["<image>"])
    resizer = tf.LlavaNextImageProcessor(size={"shortest_edge": 32}, crop_size=TILE, image_grid_pinpoints=GRIDS)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = tf.LlavaNextProcessor(resizer, tokenizer, chat_template=OPEN_ENDED, **options)
    config = tf.LlavaNextConfig(
        text_config=tf.MistralConfig(**LLAMA, **words(tokenizer), sliding_window=60),
        vision_config=tf.CLIPVisionConfig(**VISION),
        image_token_index=processor.image_token_id,
        image_grid_pinpoints=GRIDS,
    )
    return tf.LlavaNextForConditionalGeneration(config), processor


def onevision():
    tokenizer = chatml_tokenizer("<image>", "<video>")
    resizer = tf.LlavaOnevisionImageProcessor(size=TILE, image_grid_pinpoints=GRIDS)
    options = {"num_image_tokens": 16, "vision_feature_select_strategy": "full", "chat_template": chatml("<image>\n")}
    processor = tf.LlavaOnevisionProcessor(resizer, tokenizer, tf.LlavaOnevisionVideoProcessor(), **options)
    config = tf.LlavaOnevisionConfig(
        text_config=tf.Qwen2Config(**LLAMA, **words(tokenizer)),
        vision_config=tf.SiglipVisionConfig(**VISION, vision_use_head=False),
        image_token_index=processor.image_token_id,
        video_token_index=processor.video_token_id,
        image_grid_pinpoints=GRIDS,
    )
    return tf.LlavaOnevisionForConditionalGeneration(config), processor


def internvl():
    names = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer = chatml_tokenizer(extra_special_tokens=names | {"video_token": "<video>"})
    resizer = tf.GotOcr2ImageProcessor(size=TILE, max_patches=4)
    processor = tf.InternVLProcessor(resizer, tokenizer, tf.InternVLVideoProcessor(), 4, chatml("<IMG_CONTEXT>\n"))
    text = tf.Qwen2Config(**LLAMA, **words(tokenizer))
    config = tf.InternVLConfig(text_config=text, vision_config=VISION, image_token_id=processor.image_token_id)
    return tf.InternVLForConditionalGeneration(config), processor


def gemma3():
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    controls = ("<pad>", "<eos>", "<bos>", "<unk>", "<mask>")
    tokenizer = sentencepiece(
        ["<start_of_turn>", "<end_of_turn>"], tf.GemmaTokenizer, controls, extra_special_tokens=names
    )
    turn = (
        "<start_of_turn>{{ m.role }}\n"
        + content("<start_of_image>").replace("p.text", "p.text | trim")
        + "<end_of_turn>\n"
    )
    template = "{{ bos_token }}{% for m in messages %}" + turn + "{% endfor %}"
    template += "{% if add_generation_prompt %}<start_of_turn>assistant\n{% endif %}"
    processor = tf.Gemma3Processor(tf.Gemma3ImageProcessor(size=TILE), tokenizer, template, image_seq_length=4)
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12, "head_dim": 16}
    config = tf.Gemma3Config(
        text_config=tf.Gemma3TextConfig(
            **LLAMA, **words(tokenizer), **layers, query_pre_attn_scalar=16, tie_word_embeddings=False
        ),
        vision_config=tf.SiglipVisionConfig(**VISION, vision_use_head=False),
        mm_tokens_per_image=4,
        tie_word_embeddings=False,
        **{f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")},
    )
    model = tf.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)  # it starts at zero
    return model, processor


def _qwen(prefix, video, vision, **rope):
    names = {
        "vision_start": "<|vision_start|>",
        "vision_end": "<|vision_end|>",
        "image": "<|image_pad|>",
        "video": "<|video_pad|>",
    }
    tokenizer = chatml_tokenizer(*names.values())
    resizer = tf.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 128, "longest_edge": 1600})
    template = chatml("<|vision_start|><|image_pad|><|vision_end|>")
    processor = getattr(tf, f"{prefix}Processor")(resizer, tokenizer, video, chat_template=template)
    rope |= {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    config = getattr(tf, f"{prefix}Config")(
        text_config=LLAMA | words(tokenizer) | {"rope_parameters": rope, "head_dim": 16},
        vision_config={"depth": 2, "hidden_size": 16, "num_heads": 2, "patch_size": 4} | vision,
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()},
    )
    return getattr(tf, f"{prefix}ForConditionalGeneration")(config), processor


def qwen2():
    return _qwen("Qwen2VL", tf.Qwen2VLVideoProcessor(), {"embed_dim": 16, "hidden_size": 32})


def qwen25():
    vision = {"intermediate_size": 24, "out_hidden_size": 32, "window_size": 16, "fullatt_block_indexes": [1]}
    return _qwen("Qwen2_5_VL", tf.Qwen2VLVideoProcessor(), vision)


def qwen3():
    vision = {"intermediate_size": 24, "out_hidden_size": 32, "num_position_embeddings": 16}
    return _qwen(
        "Qwen3VL", tf.Qwen3VLVideoProcessor(), vision | {"deepstack_visual_indexes": [0]}, mrope_interleaved=True
    )


def ovis():
    indicators = ["<IMG_START>", "<IMG_GRID>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>"]
    tokenizer = chatml_tokenizer("<image>", "<IMG_ATOM>", *indicators)
    resizer = tf.Ovis2ImageProcessor(size=TILE, crop_to_patches=True, max_patches=4)
    processor = tf.Ovis2Processor(resizer, tokenizer, chatml("<image>\n"), image_seq_length=4)
    config = tf.Ovis2Config(
        text_config=tf.Qwen2Config(**LLAMA, **words(tokenizer)),
        vision_config=VISION | {"vocab_size": 24, "hidden_stride": 2},
        image_token_id=tokenizer.convert_tokens_to_ids("<IMG_ATOM>"),
        visual_indicator_token_ids=tokenizer.convert_tokens_to_ids(indicators),
        vocab_size=len(tokenizer),
        hidden_size=32,
    )
    model = tf.Ovis2ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.visual_embeddings_table.weight)
    return model, processor


def _blip(prefix, t5):
    tokenizer = (
        tf.AutoTokenizer.from_pretrained("google/flan-t5-small")
        if t5
        else byte_bpe(kind=tf.GPT2Tokenizer, add_bos_token=True)
    )
    pieces = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *sorted(set(" ".join(CORPUS).lower().replace("?", " ?").split())),
    ]
    bert = [tf.BertTokenizer({piece: number for number, piece in enumerate(pieces)})] * (prefix == "InstructBlip")
    processor = getattr(tf, f"{prefix}Processor")(
        tf.BlipImageProcessor(size=TILE), tokenizer, *bert, num_query_tokens=3
    )
    if t5:
        sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
        text = tf.T5Config(**sizes, vocab_size=len(tokenizer), dropout_rate=0.0, decoder_start_token_id=0)
    else:
        text = tf.OPTConfig(**TEXT, **words(tokenizer), ffn_dim=48, word_embed_proj_dim=32, dropout=0.0, init_std=0.2)
    qformer = TEXT | {"vocab_size": len(pieces), "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = getattr(tf, f"{prefix}Config")(
        text_config=text,
        vision_config=VISION | {"initializer_range": 0.2},
        qformer_config=qformer,
        num_query_tokens=3,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        initializer_range=0.2,
    )
    model = getattr(tf, f"{prefix}ForConditionalGeneration")(config)
    torch.nn.init.normal_(model.query_tokens)
    return model, processor


def clip():
    text = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return tf.CLIPModel(tf.CLIPConfig(vision_config=VISION, text_config=text)), _clip_processor()


def siglip():
    return tf.SiglipVisionModel(tf.SiglipVisionConfig(**VISION)), tf.SiglipImageProcessor(size=TILE)


def aimv2():
    return tf.Aimv2VisionModel(tf.Aimv2VisionConfig(**VISION, use_head=False)), _clip_processor()


def sam():
    vision = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "mlp_dim": 16,
        "initializer_range": 0.2,
    }
    vision |= {"output_channels": 16, "num_pos_feats": 8, "image_size": 64, "patch_size": 8, "global_attn_indexes": [0]}
    prompts = {"hidden_size": 16, "image_size": 64, "patch_size": 8}
    decoder = {"hidden_size": 16, "mlp_dim": 32, "num_attention_heads": 2, "iou_head_hidden_dim": 8}
    config = tf.SamConfig(
        vision_config=vision, prompt_encoder_config=prompts, mask_decoder_config=decoder, initializer_range=0.2
    )
    return (tf.SamModel(config),)


def phi():
    """Like Phi-2: no pad token, no chat template, and a bias in the head."""
    tokenizer = byte_bpe(kind=tf.GPT2Tokenizer)
    model = tf.PhiForCausalLM(tf.PhiConfig(**TEXT, **words(tokenizer)))
    for weight in (model.lm_head.bias, model.model.final_layernorm.bias):
        torch.nn.init.normal_(weight, std=0.3)
    torch.nn.init.uniform_(model.model.final_layernorm.weight, 0.5, 1.5)
    return model, tokenizer


def gpt2():
    tokenizer = byte_bpe(kind=tf.GPT2Tokenizer)
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = tf.GPT2Config(n_embd=32, n_layer=2, n_head=2, initializer_range=0.2, **no_dropout, **words(tokenizer))
    return tf.GPT2LMHeadModel(config), tokenizer


def granite():
    """It scales its logits."""
    tokenizer = chatml_tokenizer()
    config = tf.GraniteConfig(**LLAMA, **words(tokenizer), logits_scaling=4.0, tie_word_embeddings=True)
    return tf.GraniteForCausalLM(config), tokenizer


def chat():
    """A chat model with tied embeddings, whose template takes plain strings."""
    tokenizer = chatml_tokenizer()
    tokenizer.chat_template = chatml("").replace(content(""), "{{ '' + m.content }}")
    return tf.Qwen2ForCausalLM(tf.Qwen2Config(**LLAMA, **words(tokenizer), tie_word_embeddings=True)), tokenizer


WHOLE = {
    build.__name__: build
    for build in (
        smolvlm,
        llava,
        llava_next,
        onevision,
        internvl,
        gemma3,
        qwen2,
        qwen25,
        qwen3,
        ovis,
        convolutional,
        unknown_family,
    )
} | {
    "blip2": lambda: _blip("Blip2", t5=False),
    "blip2_t5": lambda: _blip("Blip2", t5=True),
    "instructblip": lambda: _blip("InstructBlip", t5=False),
    "instructblip_t5": lambda: _blip("InstructBlip", t5=True),
}
PIECES = {build.__name__: build for build in (clip, siglip, aimv2, sam, phi, gpt2, granite, chat)}


def save(name, folder):
    torch.manual_seed(0)
    for item in (WHOLE | PIECES)[name]():
        item.save_pretrained(folder)
