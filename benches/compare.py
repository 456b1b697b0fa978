#!/usr/bin/env python3
"""Measures stream-executor and a peer in one run, and checks that their answers agree.

The two take turns, so that a change in the machine's load falls on both. A time runs from submit
to completion, and a ratio is ours over the peer's. The exit status is 1 if an answer differs.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

Array = NDArray[Any]

# Shares of the largest value. f16 keeps 11 bits, and a ResNet-50 rounds to them some 50 times.
F32_TOLERANCE = 2e-4
F16_TOLERANCE = 1e-2
WARMUP = 10


@dataclass
class Case:
    """A workload as each side runs it."""

    arguments: list[str]
    inputs: dict[str, Array]
    peer: str
    run_peer: Callable[[], object]
    expected: Array
    tolerance: float = F32_TOLERANCE
    timed: bool = True


def onnx_runner(model: bytes | str, feed: dict[str, Array]) -> Callable[[], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    cores = len(os.sched_getaffinity(0))
    options.intra_op_num_threads = int(os.environ.get("STREAM_EXECUTOR_CPU_THREADS") or cores)
    runtime = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda: runtime.run(None, feed)[0]


def resnet_case(weights: Path, batch: int, timed: bool) -> Case:
    import onnx_resnet

    images = np.random.default_rng(0).standard_normal((batch, 224, 224, 3), dtype=np.float32)
    feed = {"images": np.ascontiguousarray(images.transpose(0, 3, 1, 2))}
    run = onnx_runner(onnx_resnet.serialize(weights, batch), feed)
    arguments = ["resnet", f"--weights={weights}", f"--batch={batch}"]
    return Case(arguments, {"images": images}, "ONNX Runtime", run, run(), timed=timed)


def minilm_case(weights: str, model: str, lengths: list[int]) -> Case:
    ids = np.random.default_rng(0).integers(1000, 30000, (len(lengths), max(lengths)))
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    run = onnx_runner(model, feed)
    inputs: dict[str, Array] = {"ids": ids.astype(np.int32), "lengths": np.array(lengths, np.int32)}
    shape = [f"--batch={len(lengths)}", f"--tokens={max(lengths)}"]
    arguments = ["minilm", f"--weights={weights}", *shape]
    return Case(arguments, inputs, "ONNX Runtime", run, run(), timed=len(lengths) == 1)


def cpu_cases() -> Iterator[Case]:
    from huggingface_hub import hf_hub_download

    resnet = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    yield resnet_case(Path(resnet), batch=1, timed=True)
    weights = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    yield minilm_case(weights, model, [128])
    yield minilm_case(weights, model, [45, 7, 1, 30])


def gpu_cases(folder: Path) -> Iterator[Case]:
    import torch
    import torchvision

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().eval()
    weights = folder / "resnet50.safetensors"
    state = model.state_dict()
    save_file({k: v.numpy() for k, v in state.items() if v.is_floating_point()}, weights)
    model = model.to(device="cuda", dtype=torch.float16, memory_format=torch.channels_last)

    def run(x: Any) -> Any:
        with torch.inference_mode():
            logits = model(x)
        torch.cuda.synchronize()
        return logits

    for batch in (1, 64):
        images = torch.randn(batch, 224, 224, 3).half()
        x = images.cuda().permute(0, 3, 1, 2).contiguous(memory_format=torch.channels_last)
        arguments = ["resnet", f"--weights={weights}", f"--batch={batch}", "--dtype=f16"]
        inputs, expected = {"images": images.numpy()}, run(x).float().cpu().numpy()
        yield Case(arguments, inputs, "eager PyTorch", partial(run, x), expected, F16_TOLERANCE)


def median_ms(run: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(WARMUP + runs):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[WARMUP:]) * 1e3


def compare(case: Case, options: argparse.Namespace, folder: Path) -> bool:
    """Prints how the two sides did, and returns whether they agree."""
    inputs, outputs = folder / "inputs.safetensors", folder / "outputs.safetensors"
    save_file(case.inputs, inputs)
    command = [options.binary, *case.arguments, f"--device={options.device}"]
    command += [f"--inputs={inputs}", f"--outputs={outputs}"]

    def run_ours(warmup: int, runs: int) -> Any:
        counts = [f"--warmup={warmup}", f"--runs={runs}"]
        done = subprocess.run(command + counts, stdout=subprocess.PIPE, check=False)
        if done.returncode != 0:
            sys.exit(f"{options.binary} failed with status {done.returncode}")
        return json.loads(done.stdout)

    report = run_ours(0, 1)
    (actual,) = load_file(outputs).values()
    error = float(np.abs(actual - case.expected).max() / np.abs(case.expected).max())
    agrees = actual.shape == case.expected.shape and error <= case.tolerance
    print(f"{report['work']} on {report['device']}")
    print(
        f"  {'agrees with' if agrees else 'DIFFERS from'} {case.peer}:"
        f" off by {error:.1e} of the largest value, where {case.tolerance:.0e} is allowed",
        flush=True,
    )
    if case.timed:
        ours, peer = [], []
        for _ in range(options.rounds):
            ours.append(run_ours(WARMUP, options.runs)["median_ms"])
            peer.append(median_ms(case.run_peer, options.runs))
        ratios = [a / b for a, b in zip(ours, peer, strict=True)]
        print(
            f"  ours {statistics.median(ours):.3f} ms, {case.peer} {statistics.median(peer):.3f} ms,"
            f" ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )
    return agrees


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("expected 1 or more")
    return int(text)


def parse_options() -> argparse.Namespace:
    binary = Path(__file__).resolve().parents[1] / "target/release/stream-executor-bench"
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    cpu = modes.add_parser("cpu", help="ResNet-50 and MiniLM in f32, against ONNX Runtime")
    gpu = modes.add_parser("gpu", help="ResNet-50 in f16, against eager PyTorch; offline")
    logits = modes.add_parser("logits", help="a ResNet's f32 logits, against ONNX Runtime; offline")
    for mode in (cpu, gpu, logits):
        mode.add_argument("--binary", type=Path, default=binary, help="stream-executor-bench")
    for mode in (cpu, gpu):
        mode.add_argument("--rounds", type=positive, default=5, help="turns for each side")
        mode.add_argument("--runs", type=positive, default=50, help="timed runs in a turn")
    for mode in (gpu, logits):
        mode.add_argument("--device", default="auto", help="auto, a platform, or PLATFORM:INDEX")
    cpu.set_defaults(device="cpu")
    logits.add_argument("--weights", type=Path, required=True, help="a safetensors checkpoint")

    options = parser.parse_args()
    options.binary = options.binary.absolute()
    if not options.binary.is_file():
        parser.error(f"no {options.binary}; run cargo build --release -p stream-executor-benches")
    if options.mode == "logits" and not options.weights.is_file():
        parser.error(f"no {options.weights}")
    return options


def main() -> int:
    options = parse_options()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if options.mode == "logits":
            cases = iter([resnet_case(options.weights, batch=2, timed=False)])
        else:
            cases = cpu_cases() if options.mode == "cpu" else gpu_cases(folder)
        failures = sum(not compare(case, options, folder) for case in cases)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
