"""SmolLM2 with quantized weights on the CPU, beside llama.cpp. Both are held to the f32 logits."""

import time
from pathlib import Path
from statistics import median

import llama_cpp
import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

import gguf_export
from cases import THREADS, Array, Ours

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = 128
STEPS = 128
# Ours may be this many times as far from the f32 model as llama.cpp is.
MAX_DIVERGENCE_RATIO = 1.25
# Neither may be further than this at each width. A model with a fault is at several nats.
MAX_DIVERGENCE = {8: 0.02, 4: 1.0}
TEXT = """A river begins as rain on high ground. The water gathers in small streams, which join one
another on their way down, and each of them carries a little sand and clay. Where the land is steep
the river cuts a narrow valley. Where it is flat the river slows, swings from side to side and drops
what it has carried. People have long built their towns on such plains, because the soil is rich and
boats can bring goods from far away. The price is the flood that comes every few years, when the snow
melts or the rain will not stop. Walls keep the water out for a time, but they also send it faster to
the next town, and so engineers now try to give the river room."""


class LlamaCpp:
    def __init__(self, path: Path, flash_attention: bool) -> None:
        self.model = llama_cpp.Llama(
            str(path),
            n_ctx=PROMPT_TOKENS + STEPS,
            n_threads=THREADS,
            n_threads_batch=THREADS,
            flash_attn=flash_attention,
            verbose=False,
        )

    def read(self, ids: list[int]) -> Array:
        """Appends tokens to the text, and gives the logits after the last."""
        self.model.eval(ids)
        logits = llama_cpp.llama_get_logits_ith(self.model.ctx, -1)
        return np.ctypeslib.as_array(logits, (self.model.n_vocab(),))

    def logits(self, prompt: list[int], drawn: list[int]) -> Array:
        self.model.reset()
        pieces = [prompt, *([token] for token in drawn)]
        return np.stack([self.read(piece).copy() for piece in pieces])

    def times(self, ids: list[int]) -> dict[str, float]:
        prompts, steps = [], []
        for _ in range(3):
            self.model.reset()
            start = time.perf_counter()
            token = int(self.read(ids).argmax())
            prompts.append(time.perf_counter() - start)
            for _ in range(STEPS):
                start = time.perf_counter()
                token = int(self.read([token]).argmax())
                steps.append(time.perf_counter() - start)
        return {"prompt_ms": 1e3 * median(prompts), "step_ms": 1e3 * median(steps)}


def divergence(name: str, logits: Array, exact: Array) -> float:
    """Prints how far the logits have moved, and gives their mean Kullback-Leibler divergence."""
    found, expected = (torch.from_numpy(it).double().log_softmax(-1) for it in (logits, exact))
    mean = float((expected.exp() * (expected - found)).sum(-1).mean())
    moved = np.sqrt(np.mean((logits - exact) ** 2))
    same = np.mean(logits.argmax(-1) == exact.argmax(-1))
    print(f"  {name}: logits move by {moved:.3f} (rms); KL {mean:.4f}; same best token {same:.0%}")
    return mean


def compare(ours: Ours, rounds: int, folder: Path) -> bool:
    """Prints how the two did at each width. Returns whether our logits are close enough."""
    checkpoint = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(checkpoint).encode(TEXT)[:PROMPT_TOKENS]
    prompt, logits = folder / "prompt.safetensors", folder / "logits.safetensors"
    save_file({"ids": np.array(ids, np.int32)}, prompt)

    are_close = True
    for bits in (8, 4):
        print(f"SmolLM2-135M with {bits}-bit weights: {len(ids)} tokens, and {STEPS} steps")
        gguf_export.write(model, bits, folder / f"{bits}.gguf")
        peers = [LlamaCpp(folder / f"{bits}.gguf", flash) for flash in (False, True)]
        command = ["llama", checkpoint, f"--prompt={prompt}", f"--bits={bits}", f"--steps={STEPS}"]
        ours(*command, f"--logits={logits}")
        found = load_file(logits)
        drawn = found["ids"][:-1].tolist()
        exact = model(torch.tensor([ids + drawn])).logits[0, len(ids) - 1 :].detach().numpy()
        own = divergence("ours", found["logits"], exact)
        theirs = divergence("llama.cpp", peers[0].logits(ids, drawn), exact)
        limit = MAX_DIVERGENCE[bits]
        if not (own <= MAX_DIVERGENCE_RATIO * theirs and own <= limit and theirs <= limit):
            print("  the logits DIFFER from those of the f32 model")
            are_close = False

        turns = [[ours(*command)[0], *(peer.times(ids) for peer in peers)] for _ in range(rounds)]
        for key in ("prompt_ms", "step_ms"):
            own_times, *of_peers = zip(
                *([side[key] for side in turn] for turn in turns), strict=True
            )
            peer_times = min(of_peers, key=median)
            own_ms, peer_ms = median(own_times), median(peer_times)
            ratios = [a / b for a, b in zip(own_times, peer_times, strict=True)]
            spread = f"({min(ratios):.3f} to {max(ratios):.3f})"
            print(f"  {key}: ours {own_ms:.2f}, llama.cpp {peer_ms:.2f};", end=" ")
            print(f"ratio {median(ratios):.3f} {spread}", flush=True)
    return are_close
