"""Llama 3.2 1B's shape on a GPU, with random weights. Each answer is held to the f32 model's."""

from pathlib import Path
from statistics import median

import torch
import transformers
from safetensors.numpy import load_file, save_file
from torch import Tensor, nn

import torch_peers
from cases import TOLERANCES, Ours, agrees

CONFIG = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131072,
    tie_word_embeddings=True,
)
PROMPT_TOKENS = 2048
CONTEXTS = (1024, 16384)
STEPS = 32
BLOCK = 32


def round_to_four_bits(model: nn.Module) -> None:
    """Leaves only weights that 4 bits hold exactly, so that one reference serves both widths."""
    for matrix in model.parameters():
        if matrix.dim() == 2:
            blocks = matrix.view(-1, BLOCK)
            extreme = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
            scale = (extreme / -8).bfloat16().float()
            blocks.copy_((blocks / scale).round().clamp(-8, 7) * scale)


class Checkpoint:
    def __init__(self, ours: Ours, folder: Path) -> None:
        self.ours = ours
        self.folder = folder
        with torch.device("cuda"):
            self.exact = transformers.LlamaForCausalLM(CONFIG).eval()
            self.narrow = transformers.LlamaForCausalLM(CONFIG).eval()
        round_to_four_bits(self.exact)
        self.narrow.load_state_dict(self.exact.state_dict())
        for weight in self.narrow.parameters():
            weight.data = weight.half()
        self.narrow.save_pretrained(folder)

    def command(self, ids: Tensor, *options: str) -> list[str]:
        prompt = self.folder / "prompt.safetensors"
        save_file({"ids": ids.int().numpy()}, prompt)
        chunk = min(len(ids), PROMPT_TOKENS)
        sizes = [f"--prompt={prompt}", f"--chunk={chunk}", f"--steps={STEPS}"]
        return ["llama", str(self.folder), "--dtype=f16", *sizes, *options]

    def has_right_logits(self, ids: Tensor, command: list[str]) -> bool:
        """Checks the logits after the prompt, and after each step."""
        path = self.folder / "logits.safetensors"
        self.ours(*command, f"--logits={path}")
        found = load_file(path)
        text = torch.cat([ids, torch.from_numpy(found["ids"][:-1])]).cuda()
        # A whole long text at once would need a score for each pair of its tokens.
        cache = transformers.DynamicCache()
        for piece in text[: len(ids) - 1].split(PROMPT_TOKENS):
            self.exact(piece[None], past_key_values=cache, logits_to_keep=1)
        logits = self.exact(text[None, len(ids) - 1 :], past_key_values=cache).logits[0]
        expected = torch_peers.to_host(logits)
        return agrees("ours", found["logits"], expected, TOLERANCES["f16"])


def compare(ours: Ours, rounds: int, folder: Path) -> bool:
    """Prints the times of decoding and of a prompt. Returns whether our logits are right."""
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch_peers.configure()
    checkpoint = Checkpoint(ours, folder / "llama")
    ids = torch.randint(CONFIG.vocab_size, (max(CONTEXTS),))
    verdicts = []

    step_ms = {}
    for context, bits in [*((context, 16) for context in CONTEXTS), (CONTEXTS[0], 4)]:
        print(f"one token at a context of {context}, with {bits}-bit weights")
        command = checkpoint.command(ids[:context], *([f"--bits={bits}"] if bits < 16 else []))
        verdicts.append(checkpoint.has_right_logits(ids[:context], command))
        (row,) = ours(*command, f"--runs={rounds}")
        print(f"  {row['step_ms']:.3f} ms; {row['step_share_of_copy']:.1%} of a copy's rate")
        step_ms[context, bits] = row["step_ms"]
    print(f"  {step_ms[CONTEXTS[0], 16] / step_ms[CONTEXTS[0], 4]:.2f} times the rate in f16")

    print(f"a prompt of {PROMPT_TOKENS}", flush=True)
    prompt = ids[:PROMPT_TOKENS]
    command = checkpoint.command(prompt)
    verdicts.append(checkpoint.has_right_logits(prompt, command))
    # It keeps no cache, which is less work than ours.
    peer = torch_peers.compiled_peer(
        lambda x: checkpoint.narrow(x, use_cache=False, logits_to_keep=1).logits,
        prompt[None].cuda(),
    )
    runs = 10
    own_times, peer_times = [], []
    for _ in range(rounds):
        own_times.append(ours(*command, f"--runs={runs}")[0]["prompt_ms"])
        peer_times.append(peer.median_ms(runs))
    ratio = median(own / theirs for own, theirs in zip(own_times, peer_times, strict=True))
    print(f"  ours {median(own_times):.2f} ms; {peer.name} {median(peer_times):.2f} ms;", end=" ")
    print(f"ratio {ratio:.3f}")
    return all(verdicts)
