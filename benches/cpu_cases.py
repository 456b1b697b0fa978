"""Exported models in f32 and a quantized one, beside ONNX Runtime and OpenVINO."""

import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnxruntime

import onnx_resnet
from cases import THREADS, Array, Case, Peer

MINILM = "Xenova/all-MiniLM-L6-v2"
QUANTIZED = "minilm-quantized"


def onnx_runtime_peer(model: bytes | Path, feed: dict[str, Array]) -> Peer:
    """It is told the shapes, as we are."""
    options = onnxruntime.SessionOptions()
    for port in onnxruntime.InferenceSession(model).get_inputs():
        for name, size in zip(port.shape, feed[port.name].shape, strict=True):
            if isinstance(name, str):
                options.add_free_dimension_override_by_name(name, size)
    options.intra_op_num_threads = THREADS
    runtime = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return Peer("ONNX Runtime", lambda: runtime.run(None, feed)[0])


def openvino_peer(model: Path, feed: dict[str, Array]) -> Peer:
    """It is told the shapes, as we are, and kept from rounding to bf16."""
    import openvino

    core = openvino.Core()
    graph = core.read_model(model)
    graph.reshape({name: list(array.shape) for name, array in feed.items()})
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": THREADS,
    }
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return Peer(
        "OpenVINO",
        lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0],
        read=np.array,
    )


def resnet_logits(weights: Path) -> Case:
    """Our hand-built ResNet with a checkpoint's weights. It is checked, and not timed."""
    images = np.random.default_rng(0).standard_normal((2, 224, 224, 3), dtype=np.float32)
    feed = {"images": np.ascontiguousarray(images.transpose(0, 3, 1, 2))}
    peer = onnx_runtime_peer(onnx_resnet.serialize(weights, len(images)), feed)
    arguments = ["resnet", f"--weights={weights}", f"--batch={len(images)}"]
    return Case(arguments, {"images": images}, [peer], timed=False)


def exported(name: str, folder: Path) -> Case:
    from architectures import ARCHITECTURES

    path = folder / f"{name}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        ARCHITECTURES[name].export(path)
    feed = {key: tensor.numpy() for key, tensor in ARCHITECTURES[name].inputs(1).items()}
    peers = [onnx_runtime_peer(path, feed)]
    if importlib.util.find_spec("openvino"):
        peers.append(openvino_peer(path, feed))
    else:
        print("SKIPPED: OpenVINO, which is not installed")
    return Case(["onnx", f"--weights={path}"], feed, peers)


def quantized_minilm() -> Case:
    """A difference in the last bit can move a quantized activation by a whole step, so that ONNX
    Runtime's levels of optimization disagree by 3% among themselves. Both sides are therefore held
    to the f32 model, and ours may be off by half as much again as theirs is."""
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download(MINILM, "onnx/model_quantized.onnx"))
    ids = np.random.default_rng(0).integers(1000, 30000, (1, 128))
    feed = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }
    peer = onnx_runtime_peer(path, feed)
    exact = onnx_runtime_peer(Path(hf_hub_download(MINILM, "onnx/model.onnx")), feed).answer
    tolerance = 1.5 * float(np.abs(peer.answer - exact).max() / np.abs(exact).max())
    arguments = ["onnx", f"--weights={path}"]
    return Case(arguments, feed, [peer], name=QUANTIZED, expected=exact, tolerance=tolerance)


def cases(names: Sequence[str], folder: Path) -> Iterator[Case]:
    for name in names:
        yield quantized_minilm() if name == QUANTIZED else exported(name, folder)
