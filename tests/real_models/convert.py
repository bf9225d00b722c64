"""Repack a SmolLM2 checkpoint as a bfloat16 GGUF file: `convert.py REPOSITORY OUTPUT`.

`prepare` runs this in an environment of its own, which has `gguf` and `huggingface-hub`.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from gguf.utility import SafetensorsLocal
from huggingface_hub import hf_hub_download

FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
BF16 = gguf.GGMLQuantizationType.BF16

# GGUF's name for each size in config.json.
DIMENSIONS = {
    "llama.attention.head_count": "num_attention_heads",
    "llama.attention.head_count_kv": "num_key_value_heads",
    "llama.block_count": "num_hidden_layers",
    "llama.context_length": "max_position_embeddings",
    "llama.embedding_length": "hidden_size",
    "llama.feed_forward_length": "intermediate_size",
}


def write_metadata(output, directory, config):
    for key, source in DIMENSIONS.items():
        output.add_uint32(key, config[source])
    output.add_float32("llama.attention.layer_norm_rms_epsilon", config["rms_norm_eps"])
    output.add_float32("llama.rope.freq_base", config["rope_theta"])

    tokenizer = json.loads((directory / "tokenizer.json").read_bytes())
    by_id = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    token_types = [gguf.TokenType.NORMAL] * len(by_id)
    for added in tokenizer["added_tokens"]:
        token_types[added["id"]] = gguf.TokenType.CONTROL
    output.add_string("tokenizer.ggml.model", "gpt2")
    output.add_string("tokenizer.ggml.pre", "smollm")
    output.add_array("tokenizer.ggml.tokens", [by_id[number] for number in range(len(by_id))])
    output.add_array("tokenizer.ggml.token_type", token_types)
    # The merges, the special token ids and the chat template.
    gguf.SpecialVocab(directory, load_merges=True).add_to_gguf(output)


def compute_rotary_order(rows, head_size):
    """The checkpoint pairs a head's row i with row i + head_size / 2, and llama.cpp with i + 1."""
    head, index = np.divmod(np.arange(rows), head_size)
    return head * head_size + index // 2 + index % 2 * (head_size // 2)


def copy_tensors(output, directory, config):
    renamed = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    with SafetensorsLocal(directory / "model.safetensors") as checkpoint:
        for source, tensor in checkpoint.items():
            if tensor.dtype != "BF16":
                sys.exit(f"{source} is {tensor.dtype}, and only BF16 can be repacked")
            name = renamed[source.removesuffix(".weight")]
            data = tensor.mmap_bytes()
            if len(tensor.shape) == 1:  # llama.cpp takes norms as float32 only
                output.add_tensor(f"{name}.weight", gguf.dequantize(data, BF16))
                continue
            rows = data.reshape(tensor.shape[0], -1)
            if name.endswith(("attn_q", "attn_k")):
                rows = rows[compute_rotary_order(len(rows), head_size)]
            output.add_tensor(f"{name}.weight", rows, raw_dtype=BF16)


def convert_checkpoint(repository, path):
    downloads = [Path(hf_hub_download(repository, name)) for name in FILES]
    directory, config = downloads[0].parent, json.loads(downloads[0].read_bytes())
    output = gguf.GGUFWriter(path, arch="llama")
    write_metadata(output, directory, config)
    copy_tensors(output, directory, config)
    output.write_header_to_file()
    output.write_kv_data_to_file()
    output.write_tensors_to_file()
    output.close()


if __name__ == "__main__":
    convert_checkpoint(*sys.argv[1:])
