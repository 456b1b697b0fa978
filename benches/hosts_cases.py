"""The Python package inside other hosts: what it adds to an execution, and how it does beside them."""

import json
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime
import stream_executor as se
import stream_executor.onnxruntime as provider
from safetensors.numpy import load_file, save_file

from cases import THREADS, TOLERANCES, Array, Ours, Peer, agrees

TINY = """<ir_version: 10, opset_import: ["": 21]>
    tiny (float[1, 8] x) => (float[1, 8] y) { y = Tanh(x) }"""
VENDORS = {"rocm": 0x1002, "cuda": 0x10DE}
PIPER = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
KOKORO = ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
KOKORO_SPECTRUM = "/decoder/decoder/generator/Concat_3_output_0"


def session_options(profile: Path | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.log_severity_level = 3
    if profile:
        options.enable_profiling = True
        options.profile_file_prefix = str(profile)
    return options


def node_times(session: Any, feed: Mapping[str, Array]) -> dict[str, list[float]]:
    """The microseconds of each node in a second run, by its provider."""
    for _ in range(2):
        session.run(None, feed)
    events = json.loads(Path(session.end_profiling()).read_text())
    start = max(it["ts"] for it in events if it["name"] == "model_run")
    times: dict[str, list[float]] = {}
    for event in events:
        if event["name"].endswith("_kernel_time") and event["ts"] >= start:
            times.setdefault(event["args"]["provider"], []).append(event["dur"])
    return times


def peers_on_device(
    model: se.Model, session: Any, feed: Mapping[str, Array], like: Array
) -> list[Peer]:
    """Both ways again, with inputs and an output that stay on the GPU. `like` is such an output."""
    name = model.outputs[0].name
    arrays = {key: model.upload(value) for key, value in feed.items()}

    def run() -> Any:
        result = model.run(arrays)[name]
        model.synchronize()
        return result

    platform, _, ordinal = model.device.partition(":")

    def upload(array: Array) -> Any:
        return onnxruntime.OrtValue.ortvalue_from_numpy(
            array, "gpu", int(ordinal), VENDORS[platform]
        )

    binding = session.io_binding()
    for key, value in feed.items():
        binding.bind_ortvalue_input(key, upload(value))
    binding.bind_ortvalue_output(name, upload(np.zeros_like(like)))
    return [
        Peer("through Python, on the device", run),
        Peer(
            "through the provider, with I/O binding",
            lambda: session.run_with_iobinding(binding),
            lambda _: binding.copy_outputs_to_cpu()[0],
        ),
    ]


@dataclass
class Bench:
    ours: Ours
    device: str
    rounds: int
    folder: Path

    def run(self, part: str) -> bool:
        """Prints one part's times. Returns whether its answers are right."""
        print(part, flush=True)
        if part in ("call", "minilm"):
            return self.overhead(part)
        return self.speech(part) if part in ("piper", "kokoro") else self.compiled(part)

    def print_beside(
        self, name: str, base: Callable[[], float], peers: list[Peer], runs: int
    ) -> None:
        """Times `base` and the peers in turn, and prints what each peer takes beside it."""
        bases = []
        times: dict[str, list[float]] = {peer.name: [] for peer in peers}
        for _ in range(self.rounds):
            bases.append(base())
            for peer in peers:
                times[peer.name].append(peer.median_ms(runs))
        print(f"  {name} {median(bases):.4f} ms")
        for peer in peers:
            pairs = list(zip(times[peer.name], bases, strict=True))
            ratios = [own / other for own, other in pairs]
            added = 1e3 * median(own - other for own, other in pairs)
            print(
                f"  {peer.name} {median(times[peer.name]):.4f} ms, which is {added:+.1f} µs; ratio"
                f" {median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f});"
                f" first {peer.first_ms:.0f} ms",
                flush=True,
            )

    def overhead(self, part: str) -> bool:
        """Beside an execution in Rust, whose inputs and outputs stay on the device."""
        path = self.folder / f"{part}.onnx"
        feed: dict[str, Array]
        if part == "call":
            onnx.save(onnx.parser.parse_model(TINY), path)
            feed = {"x": np.linspace(-1, 1, 8, dtype=np.float32)[None]}
        else:
            from architectures import ARCHITECTURES

            ARCHITECTURES[part].export(path)
            feed = {name: tensor.numpy() for name, tensor in ARCHITECTURES[part].inputs(1).items()}
        inputs = self.folder / "inputs.safetensors"
        outputs = self.folder / "outputs.safetensors"
        save_file(feed, inputs)
        runs = 2000 if part == "call" else 50
        command = ["time", "onnx", f"--weights={path}", f"--inputs={inputs}", f"--runs={runs}"]
        self.ours(*command, f"--outputs={outputs}")
        (expected,) = load_file(outputs).values()

        model = se.load(path, self.device)
        session = provider.InferenceSession(path, session_options(), self.device)
        name = model.outputs[0].name
        peers = [
            Peer("through Python", lambda: model.run(feed)[name]),
            Peer("through the provider", lambda: session.run(None, feed)[0]),
        ]
        if not model.device.startswith("cpu:"):
            peers += peers_on_device(model, session, feed, expected)
        verdicts = [agrees(peer.name, peer.answer, expected, TOLERANCES["f32"]) for peer in peers]
        self.print_beside("an execution", lambda: self.ours(*command)[0]["median_ms"], peers, runs)
        return all(verdicts)

    def speech(self, part: str) -> bool:
        """A model with shapes that depend on data, beside ONNX Runtime alone."""
        from huggingface_hub import hf_hub_download

        random = np.random.default_rng(0)
        ids = random.integers(14, 60, (1, 50))
        feed: dict[str, Array]
        if part == "piper":
            path = hf_hub_download(*PIPER)
            # The first and the last scale are those of its noise.
            scales = np.array([0, 1, 0], np.float32)
            feed = {"input": ids, "input_lengths": np.array([ids.size]), "scales": scales}
        else:
            path = hf_hub_download(*KOKORO)
            style = 0.1 * random.standard_normal((1, 256), dtype=np.float32)
            feed = {"input_ids": ids, "style": style, "speed": np.ones(1, np.float32)}

        profile = self.folder / "profile"
        alone = node_times(onnxruntime.InferenceSession(path, session_options(profile)), feed)
        shared = node_times(
            provider.InferenceSession(path, session_options(profile), self.device), feed
        )
        whole = sum(alone["CPUExecutionProvider"])
        left = shared.get("CPUExecutionProvider", [])
        print(
            f"  we take {1 - sum(left) / whole:.1%} of ONNX Runtime's time, in"
            f" {len(shared[provider.NAME])} launches, and leave it {len(left)} nodes"
        )

        plain = onnxruntime.InferenceSession(path, session_options())
        session = provider.InferenceSession(path, session_options(), self.device)
        base = Peer("ONNX Runtime", lambda: plain.run(None, feed)[0])
        peer = Peer("with the provider", lambda: session.run(None, feed)[0])
        if part == "piper":
            is_right = agrees(peer.name, peer.answer, base.answer, TOLERANCES["f32"])
        else:
            is_finite = bool(np.isfinite(peer.answer).all())
            is_whole = peer.answer.shape == base.answer.shape
            is_right = self.kokoro_agrees(path, feed) and is_finite and is_whole
        self.print_beside(base.name, lambda: base.median_ms(3), [peer], 3)
        return is_right

    def kokoro_agrees(self, path: str, feed: Mapping[str, Array]) -> bool:
        """Kokoro takes the phase of spectral bins that hold only rounding errors, so no two
        implementations give the same samples. Here both sides are given ONNX Runtime's spectrum."""
        model = onnx.load(path)
        model.graph.output.add(name=KOKORO_SPECTRUM)
        plain = onnxruntime.InferenceSession(model.SerializeToString(), session_options())
        expected, spectrum = plain.run(None, feed)

        model.graph.output.pop()
        (writer,) = [node for node in model.graph.node if KOKORO_SPECTRUM in node.output]
        model.graph.node.remove(writer)
        port = onnx.helper.make_tensor_value_info(
            KOKORO_SPECTRUM, onnx.TensorProto.FLOAT, [None] * 3
        )
        model.graph.input.append(port)
        session = provider.InferenceSession(
            model.SerializeToString(), session_options(), self.device
        )
        (found,) = session.run(None, {**feed, KOKORO_SPECTRUM: spectrum})
        return agrees("the provider, given the spectrum,", found, expected, TOLERANCES["f32"])

    def compiled(self, part: str) -> bool:
        """Our backend of torch.compile in f16, beside the default one in `reduce-overhead`."""
        import torch
        from stream_executor.torch import FallbackWarning

        import torch_peers
        from architectures import ARCHITECTURES

        if not torch.cuda.is_available():
            print("  SKIPPED: PyTorch has no GPU")
            return True
        warnings.simplefilter("error", FallbackWarning)
        torch.set_grad_enabled(False)
        module = (
            ARCHITECTURES[part].build().to("cuda", torch.half, memory_format=torch.channels_last)
        )
        arguments = [
            x.to("cuda", torch.half, memory_format=torch.channels_last)
            if x.dim() == 4
            else x.cuda()
            for x in ARCHITECTURES[part].inputs(1).values()
        ]
        expected = torch_peers.to_host(module(*arguments))
        fast = torch.compile(module, backend="stream_executor", fullgraph=True)
        own = torch_peers.torch_peer("our backend", fast, *arguments)
        # A function of its own keeps Dynamo from trying both backends' guards at each call.
        default = torch.compile(lambda *them: module(*them), mode="reduce-overhead", fullgraph=True)
        base = torch_peers.torch_peer("the default backend", default, *arguments)
        verdicts = [
            agrees(peer.name, peer.answer, expected, TOLERANCES["f16"]) for peer in (own, base)
        ]
        self.print_beside(base.name, lambda: base.median_ms(100), [own], 100)
        return all(verdicts)
