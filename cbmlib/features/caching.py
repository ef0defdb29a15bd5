"""An encoder's features in the cache, a chunk of rows at a time."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np

from cbmlib import cache
from cbmlib.data.base import Raw
from cbmlib.device import provenance
from cbmlib.environment import cache_folder, progress
from cbmlib.features.encoder import Encoder

CODE = ("features/*.py", "backbones/*.py", "data/images.py")
CHUNK = 512  # rows per cache entry: an interrupted run loses at most this many


class CachedFeatures:
    """Computes only those of an encoder's features that the cache lacks."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder
        self.settings = asdict(encoder.backbone.portable()) | {
            "bfloat16": encoder.in_bfloat16,
            "device": encoder.device.type,
        }
        # The fingerprint stands for the encoder's configuration. Its last digits follow the CPU.
        rough_fingerprint = [f"{value:.1e}" for value in encoder.fingerprint]
        software = cache.code_key(*CODE), cache.versions()["torch"]
        self.key = cache.key_of(self.settings, software, encoder.identity(), rough_fingerprint)

    def of(self, x: Raw, title: str, views: int = 0) -> np.ndarray:
        """Return the features of the whole inputs, and then of each of their `views`."""
        parts = [x[start : start + CHUNK] for start in range(0, len(x), CHUNK)]
        with ThreadPoolExecutor() as pool:
            digests = list(pool.map(type(x).digest, parts))
        rows = len(x) * (1 + views)
        key = cache.key_of(self.key, digests, views)
        with progress(None, f"features, {title}", total=rows, miniters=0) as bar:

            def chunks() -> Iterator[np.ndarray]:
                done = 0
                for view in range(1 + views):
                    for part, digest in zip(parts, digests, strict=True):
                        yield self._chunk(part, digest, view, bar.update)
                        done += len(part)
                        bar.update(done - bar.n)

            return cache.joined(chunks, rows, cache_folder() / "features" / f"{key}.npy")

    def _chunk(
        self, x: Raw, digest: str, view: int, on_rows: Callable[[int], object]
    ) -> np.ndarray:
        path = cache.entry_path("features", cache.key_of(self.key, digest, view))
        if entry := cache.read(path):
            return entry.arrays["features"]
        seed = int(digest[:7], 16) + view if view else None
        features = self.encoder.features(x, seed, on_rows)
        record = {"settings": self.settings} | provenance(self.encoder.device, seed)
        cache.write(path, {"features": features}, record)
        return features
