"""How many DataLoader workers keep the GPU busy, and what a corpus costs in disk, memory and indexing."""

import gzip
import itertools
import os
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks import _lattice_workloads as workloads
from benchmarks._lattice_workloads import PDFS, Workload
from benchmarks.harness import Bench, check, processor_time
from torchext import Alignment, Lattice, LatticeBatch, io
from torchext.data import Batch, BucketSampler, LatticeDataset, collate, prefetch
from torchext.demo.network import Network
from torchext.lattice import smbr_loss

FEATURES = 40
WORKERS = (1, 2, 3, 4, 6, 8, 12, 15)
# With these, PyTorch's own way of sending a batch is timed too.
COMPARED = (1, 3)
# More than ALWAYS workers are not tried once the GPU is busy for this share of the time.
BUSY, ALWAYS = 0.95, 3
# So many batches are timed, rounded up to whole rounds of the workers.
TIMED_BATCHES = 36
INDEXED_UTTERANCES = 10_000

Step = Callable[[Batch], object]


def write_corpus(folder: Path, work: Workload, lattices: Path | None = None) -> list[Path]:
    """Random features, gzipped lattices and alignments. `lattices` is an archive that has the workload's."""
    keys = [f"speaker{number // 100:06}-{number:09}" for number in range(len(work.items))]
    if lattices is None:
        lattices = folder / "lat.gz"
        io.write_lattices(lattices, zip(keys, work.items, strict=True))
    else:
        keys = [key for key, _ in io.read_lattices(lattices)]
    rows = dict(zip(keys, work.alignments, strict=True))
    features = ((key, torch.randn(len(row), FEATURES)) for key, row in rows.items())
    io.write_matrices(f"ark,scp:{folder / 'feats.ark'},{folder / 'feats.scp'}", features)
    lines = (f"{key} {' '.join(map(str, row.pdfs.tolist()))}\n" for key, row in rows.items())
    (folder / "ali").write_text("".join(lines))
    return [folder / "feats.ark", lattices, folder / "ali"]


def open_corpus(sources: list[Path], cache: Path) -> LatticeDataset:
    features, lattices, alignments = sources
    return LatticeDataset(features, lattices, alignments, None, cache_dir=cache)


def cache_bytes(cache: Path) -> int:
    return sum(path.stat().st_size for path in cache.iterdir())


def measure_runs(bench: Bench, an4: Path, folder: Path) -> None:
    """One thread builds a dataset, and reads and collates all of it: with an empty cache, and again."""

    def run(cache: Path) -> None:
        features, lattices, alignments = (
            an4 / "train" / name for name in ("feats.ark", "lat.*.gz", "ali.*.gz")
        )
        dataset = LatticeDataset(features, lattices, alignments, an4 / "final.mdl", cache_dir=cache)
        loader = DataLoader(dataset, batch_sampler=BucketSampler(dataset.lengths, 20_000), collate_fn=collate)
        assert sum(map(len, loader)) == len(dataset)

    caches = (folder / f"an4-{number}" for number in itertools.count())
    first = processor_time(lambda: run(next(caches)), 3)
    later = processor_time(lambda: run(folder / "an4-0"), 3)
    bench.record(
        "AN4 train, building, reading and collating",
        first_run_us=first,
        later_run_us=later,
        speedup=first / later,
    )


def measure_files(bench: Bench, name: str, sources: list[Path], folder: Path) -> LatticeDataset:
    """One thread's work for the workload as one batch, and its bytes."""
    caches = (folder / f"cache{number}" for number in itertools.count())
    first = processor_time(lambda: open_corpus(sources, next(caches)), 2)
    dataset = open_corpus(sources, folder / "cache0")
    everything = range(len(dataset))
    bench.record(
        f"{name}, one thread",
        frames=sum(dataset.lengths),
        gzipped_mb=sources[1].stat().st_size / 1e6,
        unzipped_mb=len(gzip.decompress(sources[1].read_bytes())) / 1e6,
        cache_mb=cache_bytes(folder / "cache0") / 1e6,
        filling_the_cache_us=first,
        read_us=processor_time(lambda: dataset.__getitems__(everything)),
        read_and_collate_us=processor_time(lambda: collate(dataset.__getitems__(everything))),
    )
    return dataset


def measure_index(bench: Bench, folder: Path) -> None:
    """The costs that grow with the number of utterances and not with their size. Keys have 23 characters."""
    count = INDEXED_UTTERANCES
    sources = write_corpus(
        folder, Workload([Lattice.from_paths([[0] * 64])], [Alignment([0] * 64)]).times(count)
    )
    sources[1] = folder / "lat"
    io.write_lattices(sources[1], io.read_lattices(folder / "lat.gz"))
    first = processor_time(lambda: open_corpus(sources, folder / "cache"), 1)
    disk = cache_bytes(folder / "cache")
    again = processor_time(lambda: open_corpus(sources, folder / "cache"), 2)
    listed = processor_time(lambda: open_corpus([folder / "feats.scp", *sources[1:]], folder / "cache"), 2)
    tracemalloc.start()
    dataset = open_corpus(sources, folder / "cache")
    sampler = BucketSampler(dataset.lengths, 20_000)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sum(map(len, sampler)) == count
    bench.record(
        "index, for each utterance",
        first_us=first / count,
        again_us=again / count,
        again_with_scp_us=listed / count,
        held_bytes=held / count,
        peak_bytes=peak / count,
        disk_bytes=disk / count,
    )


class Transformer(nn.Module):
    def __init__(self, width: int = 512, depth: int = 12) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0.0, batch_first=True)
        self.first, self.last = nn.Linear(FEATURES, width), nn.Linear(width, PDFS)
        self.encoder = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        padding = torch.arange(features.shape[1], device=features.device) >= lengths[:, None]
        logits: Tensor = self.last(self.encoder(self.first(features), src_key_padding_mask=padding))
        return logits


def training_step(network: nn.Module, device: torch.device) -> Step:
    optimizer = torch.optim.Adam(network.to(device).parameters(), 1e-5, fused=True)

    def step(batch: Batch) -> None:
        assert batch.targets is not None and isinstance(batch.lattices, LatticeBatch)
        with torch.autocast(device.type, torch.bfloat16):
            logits = network(batch.features, batch.lengths)
        smbr_loss(logits, batch.lattices, batch.targets, acoustic_scale=0.1).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


class PlainBatch(Batch):
    """Travels from a worker as PyTorch sends any object: each tensor in shared memory of its own."""


def batches_of(
    dataset: LatticeDataset, workers: int, device: torch.device, join: Callable[[Any], Batch] = collate
) -> Iterator[Batch]:
    """The whole workload again and again, each time read from its files."""
    whole: Any = itertools.repeat(list(range(len(dataset))))
    loader = DataLoader(
        dataset,
        batch_sampler=whole,
        collate_fn=join,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork",
    )
    return prefetch(loader, device)


def seconds_a_batch(bench: Bench, batches: Iterator[Batch], workers: int, step: Step) -> float:
    """In the steady state. Workers deliver in rounds, so it times whole rounds."""
    for _ in range(workers):
        step(next(batches))
    return bench._run(lambda: step(next(batches)), -(-TIMED_BATCHES // workers) * workers)


def drain(batches: Iterator[Batch], workers: int) -> None:
    """Drops what the workers have read ahead, which would flatter them."""
    for _ in range(2 * workers):
        next(batches)


def check_batch(batch: Batch, work: Workload) -> None:
    expected = LatticeBatch.from_lattices(work.items).tensors()
    assert batch.lattices is not None
    pairs = [*zip(batch.lattices.tensors(), expected, strict=True)]
    assert batch.targets is not None
    for actual, wanted in [*pairs, (batch.targets.pdfs, Alignment.stack(work.alignments).pdfs)]:
        if wanted.numel():
            check("the loader's batch", actual, wanted, 0)


def measure_workers(bench: Bench, name: str, dataset: LatticeDataset, work: Workload) -> None:
    steps: dict[str, tuple[Step, float]] = {}
    if bench.on_gpu:
        resident = collate(dataset.__getitems__(range(len(dataset)))).to(bench.device)
        dense = Network(torch.zeros(FEATURES), torch.ones(FEATURES), PDFS, width=2048)
        for kind, network in (("dense", dense), ("transformer", Transformer())):
            step = training_step(network, bench.device)
            steps[kind] = step, bench.time(lambda step=step: step(resident)) / 1e6  # type: ignore[misc]
            size = sum(parameter.numel() for parameter in network.parameters())
            bench.record(f"{name}, {kind} network's step", parameters=size, step_us=1e6 * steps[kind][1])

    for workers in (count for count in WORKERS if count <= (os.cpu_count() or 1)):
        row = f"{name}, workers: {workers}"
        if not bench.wants(row) or (workers > ALWAYS and not steps):
            continue
        batches = batches_of(dataset, workers, bench.device)
        check_batch(next(batches), work)
        drain(batches, workers)
        seconds = seconds_a_batch(bench, batches, workers, lambda batch: None)
        figures = {"batches_per_s": 1 / seconds, "a_workers_batch_us": 1e6 * seconds * workers}
        for kind, (step, alone) in list(steps.items()):
            # Far from keeping up, the share follows from the rate.
            if alone / seconds > 0.5 or workers == WORKERS[-1]:
                figures[f"{kind}_busy"] = alone / seconds_a_batch(bench, batches, workers, step)
                if figures[f"{kind}_busy"] >= BUSY and workers >= ALWAYS:
                    del steps[kind]
                drain(batches, workers)
        del batches
        if workers in COMPARED:
            batches = batches_of(
                dataset, workers, bench.device, lambda items: PlainBatch(**vars(collate(items)))
            )
            drain(batches, workers)
            figures["tensor_by_tensor_per_s"] = 1 / seconds_a_batch(
                bench, batches, workers, lambda batch: None
            )
            del batches
        bench.record(row, **figures)


def run(bench: Bench) -> None:
    if bench.data is None:
        name, work, lattices = "generated", workloads.generated(8).times(8), None
    else:
        name, work = "utterances", workloads.real(bench.data, "utterances")
        lattices = bench.data / "bench" / "utterances.lat.gz"
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as other:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # as in a worker, and under torchrun
        sources = write_corpus(Path(folder), work, lattices)
        if lattices is None:  # a file's final weights come back as edges
            work = work._replace(items=[item for _, item in io.read_lattices(sources[1])])
        dataset = measure_files(bench, name, sources, Path(folder))
        if bench.data is not None and bench.wants("AN4"):
            measure_runs(bench, bench.data / "an4", Path(other))
        if bench.wants("index"):
            measure_index(bench, Path(other))
        measure_workers(bench, name, dataset, work)
        torch.set_num_threads(threads)
