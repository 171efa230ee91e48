"""Loading batches in threads.

Pillow and torch release the GIL while they decode and resize. Unlike worker processes, threads
start at once, share memory, and do not import the main script again.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

_MAX_DEFAULT_WORKERS = 16
_PREFETCHED_BATCHES = 4


def get_worker_count(workers: int | None, process_count: int = 1) -> int:
    """Return ``workers``, or by default this process's part of the CPU cores."""
    if workers is not None:
        return workers
    return max(min((os.process_cpu_count() or 1) // process_count, _MAX_DEFAULT_WORKERS), 1)


def load_batches[Item, Loaded](
    load: Callable[[Item], Loaded],
    batches: Iterable[Sequence[Item]],
    worker_count: int,
    device: torch.device,
) -> Iterator[list[Loaded]]:
    """Yield ``load`` of every item, batch by batch and in order.

    With ``worker_count`` 0, the calling thread loads. For an accelerator, the threads work ahead.
    For the CPU they do not, because they would stall the model's own threads.
    """
    if not worker_count:
        yield from ([load(item) for item in batch] for batch in batches)
        return
    prefetch_count = 0 if device.type == "cpu" else _PREFETCHED_BATCHES
    pending: deque[list[Future[list[Loaded]]]] = deque()
    executor = ThreadPoolExecutor(worker_count, "ossdg-loading")

    def load_chunk(items: Sequence[Item]) -> list[Loaded]:
        return [load(item) for item in items]

    def collect_batch() -> list[Loaded]:
        return [loaded for future in pending.popleft() for loaded in future.result()]

    try:
        for batch in batches:
            size = max(len(batch) // (2 * worker_count), 1)
            starts = range(0, len(batch), size)
            pending.append([executor.submit(load_chunk, batch[i : i + size]) for i in starts])
            if len(pending) > prefetch_count:
                yield collect_batch()
        while pending:
            yield collect_batch()
    finally:
        executor.shutdown(cancel_futures=True)


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to ``device``. The copy is asynchronous on CUDA, the only backend where that is safe."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def iterate_on_host[Key](
    batches: Iterable[tuple[Key, Sequence[Tensor]]],
) -> Iterator[tuple[Key, list[Tensor]]]:
    """Yield each batch on the CPU. A CUDA batch is yielded once the next one is enqueued."""
    pending: deque[tuple[Key, list[Tensor], torch.cuda.Event]] = deque()

    def collect_batch() -> tuple[Key, list[Tensor]]:
        key, pinned_tensors, event = pending.popleft()
        event.synchronize()
        return key, [tensor.clone() for tensor in pinned_tensors]  # releases the pinned memory

    for key, tensors in batches:
        if not tensors[0].is_cuda:
            yield key, [tensor.cpu() for tensor in tensors]
            continue
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        pending.append((key, copies, torch.cuda.current_stream(tensors[0].device).record_event()))
        if len(pending) > 1:
            yield collect_batch()
    if pending:
        yield collect_batch()
