"""Tiny vision models with their families' real processors and chat templates."""

import random

import families
import torch
import transformers as hf
from PIL import Image

FAMILIES = ["idefics3", "qwen3_vl", "qwen3_5", "gemma3"]
_TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "head_dim": 16}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4, "initializer_range": 0.2}
_SIGLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
_QWENS = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 2, "rope_parameters": _AXES | {"partial_rotary_factor": 1.0}}


def picture(seed, size=(24, 16)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def _words(template, end, *tokens):
    words = families.tokenizer(template, eos_token=end)
    words.add_special_tokens({"extra_special_tokens": list(tokens)})
    words.pad_token = words.bos_token
    return words, words.convert_tokens_to_ids(list(tokens))


def _idefics3():
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    marks = "<image>", "<fake_token_around_image>", "<global-img>", *tiles
    words, (image, *_) = _words("idefics3", "<end_of_utterance>", *marks)
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    images = hf.Idefics3ImageProcessorPil(**sizes)
    config = {"text_config": {"model_type": "llama"}, "vision_config": _SIGLIP, "scale_factor": 2}
    return hf.Idefics3Processor(images, words, image_seq_len=4), config | {"image_token_id": image}


def _qwen(template, text, tower):
    marks = "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"
    words, ids = _words(template, "<|im_end|>", *marks)
    images = hf.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=1024)

    # Its part for videos needs torchvision.
    class Qwen3VLProcessor(hf.Qwen3VLProcessor):
        get_attributes = classmethod(lambda _: ["image_processor", "tokenizer"])

    names = (f"{name}_token_id" for name in ("image", "video", "vision_start", "vision_end"))
    config = {"text_config": text, "vision_config": _QWENS | tower}
    return Qwen3VLProcessor(images, words), config | dict(zip(names, ids, strict=True))


def _gemma3():
    marks = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>"}
    marks["eoi_token"] = "<end_of_image>"
    words, ids = _words("gemma3", "<end_of_turn>", *marks.values())
    words._set_model_specific_special_tokens(marks)
    images = hf.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    text = {"sliding_window": 3, "layer_types": ["sliding_attention", *["full_attention"] * 2]}
    config = {"text_config": text, "vision_config": _SIGLIP, "mm_tokens_per_image": 4}
    config |= {f"{name}_index": id_ for name, id_ in zip(marks, ids, strict=True)}
    return hf.Gemma3Processor(images, words, image_seq_length=4), config


def saved(family, folder):
    """The model and its processor, which are also saved in the folder."""
    kinds = ["linear_attention", "full_attention", "linear_attention"]
    processor, options = {
        "idefics3": _idefics3,
        "qwen3_vl": lambda: _qwen(
            "qwen3_vl", {"rope_parameters": _AXES}, {"deepstack_visual_indexes": [0, 1]}
        ),
        "qwen3_5": lambda: _qwen("qwen3_5_nothink", _LINEAR | {"layer_types": kinds}, {}),
        "gemma3": _gemma3,
    }[family]()
    words, processor.chat_template = processor.tokenizer, processor.tokenizer.chat_template
    ids = {f"{name}_token_id": getattr(words, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    options["text_config"] = _TEXT | ids | {"vocab_size": len(words)} | options["text_config"]
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.for_model(family, **options))
    with torch.no_grad():
        # Gemma's projection starts at zero, which would make all images alike.
        for weight in (p for p in model.parameters() if p.ndim == 2 and not p.any()):
            weight.normal_(std=0.2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.eval(), processor


def logprobs(model, processor, rollout):
    """Of the response, from the model's own forward on what its processor makes of the chat."""
    options = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
    inputs = dict(processor.apply_chat_template(rollout.row.content, tokenize=True, **options))
    assert inputs["input_ids"][0].tolist() == list(map(int, rollout.prompt_ids))
    response = torch.tensor([rollout.response_ids])
    added = {"input_ids": response, "attention_mask": torch.ones_like(response)}
    added |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), torch.zeros_like(response))
    inputs |= {name: torch.cat([inputs[name], added[name]], 1) for name in added if name in inputs}
    logits = model(**inputs).logits[0, -response.shape[1] - 1 : -1]
    return logits.log_softmax(-1).gather(1, response.T)[:, 0]
