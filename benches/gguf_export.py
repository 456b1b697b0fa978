"""Writes a checkpoint of Llama's architecture as a GGUF file, for llama.cpp. It has no tokenizer."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np

from cases import Array

TYPES = {4: gguf.GGMLQuantizationType.Q4_0, 8: gguf.GGMLQuantizationType.Q8_0}


def interleaved(rows: Array, heads: int) -> Array:
    """llama.cpp turns neighbouring features of a head together, and transformers its two halves."""
    return rows.reshape(heads, 2, -1, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def write(model: Any, bits: int, path: Path) -> None:
    """Every matrix of `model`, which is from transformers, is quantized in blocks of 32."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values: Array = parameter.detach().numpy().astype(np.float32)
        if "q_proj" in name:
            values = interleaved(values, config.num_attention_heads)
        elif "k_proj" in name:
            values = interleaved(values, config.num_key_value_heads)
        stored = names.get_name(name, try_suffixes=[".weight"])
        if values.ndim == 1:
            writer.add_tensor(stored, values)
        else:
            writer.add_tensor(stored, gguf.quantize(values, TYPES[bits]), raw_dtype=TYPES[bits])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
