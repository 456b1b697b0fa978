"""Whole models in f32, beside ONNX Runtime."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime

import onnx_resnet
from cases import Array, Case, Peer


def onnx_peer(model: bytes | str, feed: dict[str, Array]) -> Peer:
    options = onnxruntime.SessionOptions()
    cores = len(os.sched_getaffinity(0))
    options.intra_op_num_threads = int(os.environ.get("STREAM_EXECUTOR_CPU_THREADS") or cores)
    runtime = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return Peer("ONNX Runtime", lambda: runtime.run(None, feed)[0])


def resnet(weights: Path, batch: int, timed: bool) -> Case:
    images = np.random.default_rng(0).standard_normal((batch, 224, 224, 3), dtype=np.float32)
    feed = {"images": np.ascontiguousarray(images.transpose(0, 3, 1, 2))}
    peer = onnx_peer(onnx_resnet.serialize(weights, batch), feed)
    arguments = ["resnet", f"--weights={weights}", f"--batch={batch}"]
    return Case(arguments, {"images": images}, [peer], timed=timed)


def minilm(weights: str, model: str, lengths: list[int]) -> Case:
    ids = np.random.default_rng(0).integers(1000, 30000, (len(lengths), max(lengths)))
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    inputs: dict[str, Array] = {"ids": ids.astype(np.int32), "lengths": np.array(lengths, np.int32)}
    shape = [f"--batch={len(lengths)}", f"--tokens={max(lengths)}"]
    arguments = ["minilm", f"--weights={weights}", *shape]
    return Case(arguments, inputs, [onnx_peer(model, feed)], timed=len(lengths) == 1)


def cases() -> Iterator[Case]:
    from huggingface_hub import hf_hub_download

    checkpoint = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    yield resnet(Path(checkpoint), batch=1, timed=True)
    weights = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    yield minilm(weights, model, [128])
    yield minilm(weights, model, [45, 7, 1, 30])
