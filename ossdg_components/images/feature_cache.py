"""A float32 vector for each image, kept in one SQLite file."""

import hashlib
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import batched
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from .decoding import DECODER_VERSION

MAX_BYTES = 8 << 30
_TIMEOUT_SECONDS = 20
_CHUNK_SIZE = 512
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
# No fsync: after a power failure, the checksums reject whatever was lost.
_SETUP = """
PRAGMA page_size = 32768;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS vectors (key BLOB UNIQUE, checksum INTEGER, vector BLOB);
"""


class FeatureCache:
    """Stores one vector for each image digest. Any failure is a cache miss, never an error.

    Each call opens its own connection, so threads and processes can share the cache.

    Args:
        recipe: text that identifies everything besides the image that determines a vector.
        directory: by default ``ossdg_features`` in :func:`torch.hub.get_dir`.
        max_bytes: the size limit for all recipes together. The oldest rows are evicted first.
    """

    def __init__(
        self,
        recipe: str,
        directory: str | PathLike[str] | None = None,
        *,
        max_bytes: int = MAX_BYTES,
    ) -> None:
        directory = Path(directory or Path(torch.hub.get_dir(), "ossdg_features"))
        self.path = directory / "features.sqlite3"
        self.max_bytes = max_bytes
        self._key_prefix = hashlib.sha256(repr((DECODER_VERSION, recipe)).encode()).digest()

    def read(self, digests: Sequence[str]) -> list[NDArray[np.float32] | None]:
        """Return each digest's vector, or None if it is absent or damaged."""
        keys = [self._compute_key(digest) for digest in digests]
        vectors = {}
        with self._ignore_failures(), closing(self._connect("rw")) as connection:
            for chunk in batched(keys, _CHUNK_SIZE, strict=False):
                rows = connection.execute(
                    "SELECT CAST(key AS BLOB), CAST(checksum AS INTEGER), CAST(vector AS BLOB) "
                    f"FROM vectors WHERE key IN ({','.join('?' * len(chunk))})",
                    chunk,
                )
                for key, checksum, vector in rows:
                    if key and vector and checksum == zlib.crc32(key + vector):
                        vectors[key] = np.frombuffer(vector, "<f4").astype(np.float32)
        return [vectors.get(key) for key in keys]

    def write(self, digests: Sequence[str], features: ArrayLike) -> None:
        """Store row ``i`` of the ``(N, D)`` features for digest ``i``, unless it has NaN or inf."""
        vectors = np.asarray(features, "<f4")
        if vectors.ndim != 2 or len(vectors) != len(digests):
            raise ValueError(f"features must have shape ({len(digests)}, D), got {vectors.shape}")
        for chunk in batched(zip(digests, vectors, strict=True), _CHUNK_SIZE, strict=False):
            pairs = [(self._compute_key(d), v.tobytes()) for d, v in chunk if np.isfinite(v).all()]
            rows = [(key, zlib.crc32(key + vector), vector) for key, vector in pairs]
            # A damaged file is deleted by the first attempt, and created again by the second.
            if not (self._insert(rows) or self._insert(rows)):
                return

    def _insert(self, rows: list[tuple[bytes, int, bytes]]) -> bool:
        with self._ignore_failures():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(self._connect("rwc")) as connection, connection:
                connection.executescript(_SETUP)
                connection.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", rows)
                self._evict(connection)
            return True
        return False

    def _evict(self, connection: sqlite3.Connection) -> None:
        used_bytes = (
            "SELECT (page_count - freelist_count) * page_size "
            "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        oldest = "SELECT rowid FROM vectors ORDER BY rowid LIMIT 32"
        while connection.execute(used_bytes).fetchone()[0] > self.max_bytes:
            if not connection.execute(f"DELETE FROM vectors WHERE rowid IN ({oldest})").rowcount:
                return

    def _connect(self, mode: str) -> sqlite3.Connection:
        uri = f"{self.path.absolute().as_uri()}?mode={mode}"
        return sqlite3.connect(uri, timeout=_TIMEOUT_SECONDS, uri=True)

    def _compute_key(self, digest: str) -> bytes:
        return hashlib.sha256(self._key_prefix + digest.encode()).digest()

    @contextmanager
    def _ignore_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            pass
        except (sqlite3.Error, UnicodeDecodeError) as error:  # a message can quote damaged bytes
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
            # A new file has no table until the process that creates it has committed.
            if code in _DAMAGE_CODES and "no such table" not in str(error):
                with suppress(OSError):
                    self.path.unlink()
