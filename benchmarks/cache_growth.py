"""The time to add one cache entry, in caches of 300 and of 3,000 entries, with room to spare and at the size limit.

python benchmarks/cache_growth.py
"""

import os
import tempfile
import time

import numpy as np
import pandas as pd
from common import show

from surgnb.core.cache import compute_digest, get_cached_array

ENTRY_BYTES = 10_000


def add_entries(indices: range) -> float:
    """Add an entry for each of `indices`, and return the mean milliseconds for one."""
    start = time.perf_counter()
    for index in indices:
        get_cached_array("features", compute_digest(index), 1, lambda: [np.zeros((1, ENTRY_BYTES - 128), np.uint8)])
    return 1000 * (time.perf_counter() - start) / len(indices)


def measure_new_entry(entry_count: int, is_full: bool) -> float:
    """Return the mean milliseconds for a new entry. A full cache is timed over enough entries to include its evictions."""
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["SURGNB_CACHE"] = cache_directory
        os.environ["SURGNB_CACHE_GB"] = str(entry_count * ENTRY_BYTES / 1e9 if is_full else 50)
        add_entries(range(entry_count))
        return add_entries(range(entry_count, entry_count + (600 if is_full else 100)))


if __name__ == "__main__":
    rows = [
        {"cache": name, **{f"{count:,} entries": measure_new_entry(count, is_full) for count in (300, 3000)}}
        for name, is_full in {"below its limit": False, "full": True}.items()
    ]
    show("Milliseconds for a new entry", pd.DataFrame(rows))
