import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ossdg_components.images import feature_cache
from ossdg_components.images.feature_cache import FeatureCache

DIGESTS = [str(index) for index in range(600)]
FEATURES = np.random.default_rng(0).normal(size=(600, 256)).astype(np.float32)


def count_hits(cache):
    """Count the stored vectors, and check that none is wrong."""
    hits = [(a, b) for a, b in zip(cache.read(DIGESTS), FEATURES, strict=True) if a is not None]
    assert all(np.array_equal(actual, expected) for actual, expected in hits)
    return len(hits)


def test_vectors_are_keyed_by_digest_recipe_and_decoder_version(tmp_path, monkeypatch):
    directory = tmp_path / "a #?%20 b"
    assert count_hits(FeatureCache("recipe", directory)) == 0
    FeatureCache("recipe", directory).write(DIGESTS, FEATURES)
    assert count_hits(FeatureCache("recipe", directory)) == 600
    assert count_hits(FeatureCache("other", directory)) == 0
    monkeypatch.setattr(feature_cache, "DECODER_VERSION", -1)
    assert count_hits(FeatureCache("recipe", directory)) == 0


def test_non_finite_vectors_are_not_stored(tmp_path):
    cache = FeatureCache("recipe", tmp_path)
    cache.write(["a", "b"], [[np.nan], [1.0]])
    assert cache.read(["a", "b", "b"]) == [None, [1.0], [1.0]]


@pytest.mark.parametrize("damage", ["empty", "text", "truncated", "schema", "zeroed", "bit"])
def test_damage_gives_misses_until_the_next_write(damage, tmp_path):
    cache = FeatureCache("recipe", tmp_path)
    cache.write(DIGESTS, FEATURES)
    content = cache.path.read_bytes()
    middle, vector = len(content) // 2, FEATURES[7].tobytes()
    damaged = {
        "empty": b"",
        "text": b"not a database" * 100,
        "truncated": content[:middle],
        "schema": content.replace(b"checksum", b"check\xffum"),
        "zeroed": content[:middle] + bytes(len(content) - middle),
        "bit": content.replace(vector, bytes([vector[0] ^ 1]) + vector[1:]),
    }
    cache.path.write_bytes(damaged[damage])
    assert count_hits(cache) < 600
    cache.write(DIGESTS, FEATURES)
    assert count_hits(cache) == 600


def test_unwritable_directory_gives_misses(tmp_path):
    (tmp_path / "file").touch()
    cache = FeatureCache("recipe", tmp_path / "file" / "cache")
    cache.write(DIGESTS, FEATURES)
    assert count_hits(cache) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs setrlimit")
@pytest.mark.parametrize("limit", [2100, 200_000])
def test_short_write_is_recovered_from(limit, tmp_path):
    import resource

    cache, limits = FeatureCache("recipe", tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        cache.write(DIGESTS, FEATURES)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert count_hits(cache) < 600
    cache.write(DIGESTS, FEATURES)
    assert count_hits(cache) == 600


def test_oldest_rows_are_evicted_at_the_size_limit(tmp_path):
    cache = FeatureCache("recipe", tmp_path, max_bytes=300_000)
    for start in range(0, 600, 20):
        cache.write(DIGESTS[start : start + 20], FEATURES[start : start + 20])
    is_stored = [vector is not None for vector in cache.read(DIGESTS)]
    assert is_stored == sorted(is_stored)
    assert 100 < count_hits(cache) < 300
    assert cache.path.stat().st_size < 400_000


def write_shard(cache, shard):
    for start in range(shard * 10, 600, 40):
        cache.write(DIGESTS[start : start + 10], FEATURES[start : start + 10])
        cache.read(DIGESTS[:50])


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_processes_share_the_cache(tmp_path):
    cache, context = FeatureCache("recipe", tmp_path), multiprocessing.get_context("fork")
    processes = [context.Process(target=write_shard, args=(cache, shard)) for shard in (0, 1)]
    for process in processes:
        process.start()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write_shard, [cache] * 2, (2, 3)))
    for process in processes:
        process.join()
    assert count_hits(cache) == 600
