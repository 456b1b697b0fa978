"""Exported models in f16, beside torch.compile and a PyTorch CUDA graph.

Each model and batch has a process of its own. They compile side by side, and take turns at the GPU
for their first runs, in which PyTorch times its kernels.
"""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.synchronize import Lock
from pathlib import Path

import torch
from torch import Tensor

import torch_peers
from architectures import ARCHITECTURES
from cases import Array, Case, Peer

PROCESSES = multiprocessing.get_context("spawn")

# In a worker process: its turn at the GPU, and its peers by name.
gpu_turn: Lock
peers: dict[str, Peer] = {}


@dataclass
class WorkerPeer:
    """A `Peer` that lives in a worker process."""

    name: str
    answer: Array
    worker: ProcessPoolExecutor

    def median_ms(self, runs: int) -> float:
        return self.worker.submit(time_peer, self.name, runs).result()


@dataclass
class Prepared:
    inputs: dict[str, Array]
    # The answer of the model in f32.
    expected: Array
    # By the name of each peer.
    answers: dict[str, Array]


def start_worker(turn: Lock) -> None:
    global gpu_turn
    gpu_turn = turn
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    torch_peers.configure()


def export(name: str, path: Path) -> None:
    torch.set_num_threads(1)
    ARCHITECTURES[name].export(path)


def prepare(name: str, batch: int) -> Prepared:
    model = ARCHITECTURES[name].build()
    inputs = ARCHITECTURES[name].inputs(batch)

    def narrowed(x: Tensor) -> Tensor:
        if x.dim() == 4:
            return x.to(torch.float16, memory_format=torch.channels_last)
        return x.half() if x.is_floating_point() else x

    def run(*arguments: Tensor) -> Tensor:
        """Its inputs and its output are those of the exported file, as ours are."""
        return model(*map(narrowed, arguments)).float().contiguous()

    with torch.no_grad(), ExitStack() as turn:
        arguments = [tensor.cuda() for tensor in inputs.values()]
        with gpu_turn:
            with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
                expected = torch_peers.to_host(model.cuda()(*arguments))
            model.to(torch.float16, memory_format=torch.channels_last)
            graph = torch_peers.graph_peer(run, *arguments)
            torch.cuda.empty_cache()
        compiled = torch_peers.compiled_peer(
            run, *arguments, on_compiled=lambda: turn.enter_context(gpu_turn)
        )
        torch.cuda.empty_cache()
    peers.update({peer.name: peer for peer in (compiled, graph)})
    return Prepared(
        {key: tensor.numpy() for key, tensor in inputs.items()},
        expected,
        {name: peer.answer for name, peer in peers.items()},
    )


def time_peer(name: str, runs: int) -> float:
    with torch.no_grad():
        return peers[name].median_ms(runs)


def cases(names: Sequence[str], folder: Path) -> Iterator[Case]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: folder / f"{name}.onnx" for name in names}
    jobs = [(name, batch) for name in names for batch in (1, ARCHITECTURES[name].large_batch)]
    turn = PROCESSES.Lock()
    with ExitStack() as stack:
        exporters = stack.enter_context(ProcessPoolExecutor(mp_context=PROCESSES))
        workers = {
            job: stack.enter_context(ProcessPoolExecutor(1, PROCESSES, start_worker, (turn,)))
            for job in jobs
        }
        pending = {job: worker.submit(prepare, *job) for job, worker in workers.items()}
        missing = {name: path for name, path in paths.items() if not path.exists()}
        list(exporters.map(export, missing, missing.values()))
        # Nothing is timed until every process is idle.
        prepared = {job: future.result() for job, future in pending.items()}

        for (name, batch), ready in prepared.items():
            worker = workers[name, batch]
            rivals = [WorkerPeer(peer, answer, worker) for peer, answer in ready.answers.items()]
            arguments = ["onnx", f"--weights={paths[name]}", f"--batch={batch}"]
            yield Case(arguments, ready.inputs, rivals, "f16", ready.expected)
