"""An encoder's features in the cache, a chunk of rows at a time."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from cbmlib import cache
from cbmlib.data.base import Raw
from cbmlib.device import provenance
from cbmlib.environment import cache_folder, progress
from cbmlib.features.encoder import Encoder

CHUNK = 512  # rows per cache entry: an interrupted run loses at most this many


def cached_features(encoder: Encoder, x: Raw, title: str) -> np.ndarray:
    """Return the features (rows, features) of `x`, computing only those that the cache lacks."""
    chunks = [x[start : start + CHUNK] for start in range(0, len(x), CHUNK)]
    with ThreadPoolExecutor() as pool:
        digests = list(pool.map(type(x).digest, chunks))
    path = cache_folder() / "features" / f"{cache.key_of(encoder.key, digests)}.npy"
    with progress(None, f"features, {title}", total=len(x), miniters=0) as bar:

        def features_by_chunk() -> Iterator[np.ndarray]:
            rows_done = 0
            for chunk, digest in zip(chunks, digests, strict=True):
                yield _chunk_features(encoder, chunk, digest, bar.update)
                rows_done += len(chunk)
                bar.update(rows_done - bar.n)  # a cached chunk has not moved the bar

        return cache.joined(features_by_chunk, len(x), path)


def _chunk_features(
    encoder: Encoder, chunk: Raw, digest: str, on_rows: Callable[[int], object]
) -> np.ndarray:
    """Read the features of the inputs whose hash is `digest`, or else compute and store them.

    `encoder.key` is a hash of all that decides the frozen network's output (rows, features).
    `on_rows` is called with the size of each batch that is computed. Either way, `note_cost`
    reports the processor time that the features first took, so that a run's recorded cost holds
    with a warm cache.
    """
    path = cache.entry_path("features", cache.key_of(encoder.key, digest))
    if entry := cache.read(path):
        cache.note_cost(path, entry.record["seconds"])
        return entry.arrays["features"]
    began = time.process_time()
    features = encoder.features(chunk, on_rows)
    seconds = time.process_time() - began
    record = {"settings": encoder.settings, "seconds": seconds} | provenance(encoder.device)
    cache.write(path, {"features": features}, record)
    cache.note_cost(path, seconds)
    return features
