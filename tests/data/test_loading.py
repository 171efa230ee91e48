import threading

import pytest
import torch

from ossdg_components.data.loading import get_worker_count, load_batches


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("worker_count", [0, 1, 3])
def test_batches_keep_their_order(worker_count, device):
    batches = [range(start, start + 7) for start in range(0, 70, 7)]
    loaded = load_batches(str, batches, worker_count, torch.device(device))
    assert list(loaded) == [list(map(str, batch)) for batch in batches]


def test_zero_workers_load_in_the_calling_thread():
    ((thread,),) = load_batches(lambda _: threading.get_ident(), [[0]], 0, torch.device("cpu"))
    assert thread == threading.get_ident()


def test_default_worker_count_ignores_torchs_thread_count(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 32)
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)  # as under torchrun
    assert (get_worker_count(None, 4), get_worker_count(0, 4)) == (8, 0)
