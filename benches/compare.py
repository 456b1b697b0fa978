#!/usr/bin/env python3
"""Measures stream-executor and its peers in one run, and checks that their answers agree.

They take turns, so that a change in the machine's load falls on all. A time runs from submit to
completion, and a ratio is ours over the best peer's. The exit status is 1 if an answer differs.
"""

import argparse
import functools
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import ml_dtypes  # noqa: F401 - importing it lets NumPy hold bf16
import numpy as np
from safetensors.numpy import load_file, save_file

from cases import THREADS, TOLERANCES, WARMUP, Array, Case, Peer, agrees

Row = dict[str, Any]
SUITE = ["resnet", "mobilenet", "efficientnet", "convnext", "vit", "bert-base", "whisper", "unet"]
# These are compared too, and left out of the suite's mean.
EXTRAS = ["minilm", "minilm-quantized"]
HOST_PARTS = ["call", "minilm", "piper", "kokoro", "resnet", "bert-base"]
BASELINE = "ours with the vendor's libraries"


def run_ours(options: argparse.Namespace, folder: Path, *arguments: str) -> list[Row]:
    """The lines that the benchmark binary prints. Its disk cache is empty when a run starts."""
    command = [options.binary, *arguments, f"--device={options.device}"]
    variables = os.environ | {
        "STREAM_EXECUTOR_CACHE": str(folder / "cache"),
        "STREAM_EXECUTOR_CPU_THREADS": str(THREADS),
    }
    done = subprocess.run(command, stdout=subprocess.PIPE, env=variables, check=False)
    if done.returncode != 0:
        sys.exit(f"{options.binary} failed with status {done.returncode}")
    return [json.loads(line) for line in done.stdout.splitlines()]


def is_right(case: Case, name: str, answer: Array) -> bool:
    expected = case.peers[0].answer if case.expected is None else case.expected
    if answer is expected:
        return True
    found = answer.view(np.float32) if answer.dtype == np.complex64 else answer.astype(np.float32)
    tolerance = case.tolerance or TOLERANCES[case.dtype]
    return agrees(name, found.reshape(expected.shape), expected, tolerance)


def compare(case: Case, options: argparse.Namespace, folder: Path) -> tuple[bool, Row | None]:
    """Prints how the sides did. Returns whether they agree, and the times."""
    inputs, outputs = folder / "inputs.safetensors", folder / "outputs.safetensors"
    save_file(case.inputs, inputs)
    data = [f"--dtype={case.dtype}", f"--inputs={inputs}"]
    command = ["time", *case.arguments, *data]
    (cold,) = run_ours(options, folder, *command, f"--outputs={outputs}", "--warmup=0", "--runs=1")
    work = case.name or cold["work"]
    print(f"{work} on {cold['device']}")
    (answer,) = load_file(outputs).values()
    verdicts = [is_right(case, "ours", answer)]
    verdicts += [is_right(case, peer.name, peer.answer) for peer in case.peers]
    if not case.timed:
        return all(verdicts), None

    ours: list[Row] = []
    theirs: dict[str, list[float]] = {peer.name: [] for peer in case.peers}
    runs = [f"--warmup={WARMUP}", f"--runs={options.runs}"]
    for _ in range(options.rounds):
        ours += run_ours(options, folder, *command, *runs)
        if case.baseline:
            (row,) = run_ours(options, folder, "time", *case.baseline, *data, *runs)
            theirs.setdefault(BASELINE, []).append(row["median_ms"])
        for peer in case.peers:
            theirs[peer.name].append(peer.median_ms(options.runs))
    best = min(theirs, key=lambda name: median(theirs[name]))
    ratios = [own["median_ms"] / peer for own, peer in zip(ours, theirs[best], strict=True)]
    own = {
        key: median(it[key] for it in ours) for key in ("median_ms", "first_ms", "initialize_ms")
    }
    print(
        f"  ours {own['median_ms']:.3f} ms; first {own['first_ms']:.3f} ms; initialize"
        f" {cold['initialize_ms']:.0f} ms, and {own['initialize_ms']:.0f} ms with a warm cache"
    )
    for peer in case.peers:
        first = f"; first {peer.first_ms:.0f} ms" if isinstance(peer, Peer) else ""
        print(f"  {peer.name} {median(theirs[peer.name]):.3f} ms{first}")
    if case.baseline:
        print(f"  {BASELINE} {median(theirs[BASELINE]):.3f} ms")
    print(f"  ratio {median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})", flush=True)
    return all(verdicts), {"work": work, "peer": best, "ratio": median(ratios)}


def print_own_measures(options: argparse.Namespace, folder: Path) -> None:
    """Those that have no peer but the hardware."""
    is_gpu = options.mode != "cpu"
    commands = [["decode", "--dtype=f16" if is_gpu else "--dtype=f32"], ["overhead"], ["scaling"]]
    for command in [["kernels"]] * is_gpu + commands:
        print(command[0])
        for row in run_ours(options, folder, *command):
            numbers = (f"{key} {it:.5g}" for key, it in row.items() if isinstance(it, float))
            print(f"  {row['work']}: {', '.join(numbers)}", flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("expected 1 or more")
    return int(text)


def parse_options() -> argparse.Namespace:
    binary = Path(__file__).resolve().parents[1] / "target/release/stream-executor-bench"
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    cpu = modes.add_parser("cpu", help="exported models, against ONNX Runtime and OpenVINO")
    gpu = modes.add_parser("gpu", help="exported models, against PyTorch; offline")
    decoding = modes.add_parser("decoding", help="Llama 3.2 1B's shape on a GPU; offline")
    built = modes.add_parser("built", help="our own programs, against PyTorch and JAX; offline")
    portable = modes.add_parser("portable", help="our GPU kernels alone, against others'; offline")
    logits = modes.add_parser("logits", help="a ResNet's f32 logits, against ONNX Runtime; offline")
    llama = modes.add_parser("llama", help="SmolLM2 in 8 and 4 bits on the CPU, against llama.cpp")
    hosts = modes.add_parser("hosts", help="the Python package, in ONNX Runtime and torch.compile")
    for mode in modes.choices.values():
        mode.add_argument("--binary", type=Path, default=binary, help="stream-executor-bench")
    for mode in (cpu, gpu, decoding, built, portable, llama, hosts):
        mode.add_argument("--rounds", type=positive, default=5, help="turns for each side")
    for mode in (cpu, gpu, built, portable):
        mode.add_argument("--runs", type=positive, default=50, help="timed runs in a turn")
    for mode in (cpu, gpu):
        mode.add_argument("--json", type=Path, help="save the ratios here, for chart.py")
        mode.add_argument("--exports", type=Path, help="keep the exported models in this folder")
    for mode in (gpu, decoding, built, portable, logits, hosts):
        mode.add_argument("--device", default="auto", help="auto, a platform, or PLATFORM:INDEX")
    for mode in (cpu, llama):
        mode.set_defaults(device="cpu")
    cpu.add_argument("--models", nargs="+", default=[*SUITE, *EXTRAS], choices=[*SUITE, *EXTRAS])
    gpu.add_argument("--models", nargs="+", default=SUITE, choices=SUITE)
    hosts.add_argument("--parts", nargs="+", default=HOST_PARTS, choices=HOST_PARTS)
    logits.add_argument("--weights", type=Path, required=True, help="a safetensors checkpoint")

    options = parser.parse_args()
    options.binary = options.binary.absolute()
    if not options.binary.is_file():
        parser.error(f"no {options.binary}; run cargo build --release -p stream-executor-benches")
    if options.mode == "logits" and not options.weights.is_file():
        parser.error(f"no {options.weights}")
    return options


def cases(options: argparse.Namespace, folder: Path) -> Iterable[Case]:
    """Only the peers that a mode needs are imported."""
    if options.mode == "gpu":
        import gpu_cases

        return gpu_cases.cases(options.models, options.exports or folder)
    if options.mode == "built":
        # JAX would otherwise take most of the GPU's memory from the others.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import built_cases

        return built_cases.cases(folder)
    if options.mode == "portable":
        import portable_cases

        return portable_cases.cases(folder)
    import cpu_cases

    if options.mode == "cpu":
        return cpu_cases.cases(options.models, options.exports or folder)
    return [cpu_cases.resnet_logits(options.weights)]


def main() -> int:
    options = parse_options()
    with tempfile.TemporaryDirectory() as name:
        ours = functools.partial(run_ours, options, Path(name))
        if options.mode == "hosts":
            import hosts_cases

            bench = hosts_cases.Bench(ours, options.device, options.rounds, Path(name))
            verdicts = [bench.run(part) for part in options.parts]
            return 0 if all(verdicts) else 1
        if options.mode in ("llama", "decoding"):
            module = importlib.import_module(f"{options.mode}_cases")
            return 0 if module.compare(ours, options.rounds, Path(name)) else 1
        results = [compare(case, options, Path(name)) for case in cases(options, Path(name))]
        if options.mode in ("cpu", "gpu"):
            rows = [row for _, row in results if row]
            speeds = [1 / row["ratio"] for row in rows if row["work"].startswith(tuple(SUITE))]
            if speeds:
                print(f"the suite runs {geometric_mean(speeds):.2f} times as fast (geometric mean)")
            if options.json:
                options.json.write_text(json.dumps(rows))
        if options.mode in ("cpu", "built"):
            print_own_measures(options, Path(name))
    return 0 if all(agreed for agreed, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
