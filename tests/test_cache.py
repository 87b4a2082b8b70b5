"""The cache detects corrupt entries, enforces its size limit, and deletes no file that it did not write."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from surgnb import InputError
from surgnb.core import cache
from surgnb.core.cache import compute_digest, get_cached_array, hash_file, release_memory_map
from surgnb.learn import training
from surgnb.runtime.devices import select_compute

pytestmark = pytest.mark.usefixtures("empty_cache")


def get_entry(name, kind="features"):
    """Return the 1 MB cache entry for `name`, creating it if needed."""
    return get_cached_array(kind, compute_digest(name), 250, lambda: [np.ones((250, 1000), np.float32)])


def list_cached_names(directory, names):
    return "".join(name for name in names if list(directory.glob(f"*/{compute_digest(name)}.npy")))


def write_zeros(path, fraction, byte_count=4096):
    with Path(path).open("r+b") as file:
        file.seek(int(fraction * Path(path).stat().st_size))
        file.write(bytes(byte_count))


@pytest.mark.parametrize("fraction", [0, 0.37, 0.99])
def test_corrupt_entry_is_recomputed(fraction):
    write_zeros(path := get_entry("a").filename, fraction)
    assert get_entry("a").all() and np.load(path).shape == (250, 1000)


def test_large_entry_checksum_is_memoized_until_the_file_changes(monkeypatch):
    monkeypatch.setattr(cache, "LARGE", 0)
    path = get_entry("a").filename
    with monkeypatch.context() as patch:
        patch.setattr("zlib.crc32", None)
        assert get_entry("a").all()
    write_zeros(path, 0.5)
    os.utime(path, (1, 1))
    assert get_entry("a").all()


def test_corrupt_file_digest_is_recomputed(tmp_path, empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "LARGE", 0)
    (tmp_path / "case").write_text("a recording")
    expected = hash_file(tmp_path / "case")
    [digest_path] = [path for path in empty_cache.glob("digests/*") if not path.suffix]
    write_zeros(digest_path, 0, 64)
    assert hash_file(tmp_path / "case") == expected


@pytest.mark.parametrize("fraction", [0, 0.1, 0.5, 0.98])
def test_corrupt_checkpoint_is_not_resumed(fraction, empty_cache, monkeypatch, capsys):
    def train_linear_model(epochs):
        torch.manual_seed(0)
        model, remaining_epochs = nn.Linear(100, 100), iter(range(epochs))

        def compute_loss(inputs):
            return {"loss": model(inputs).square().mean()}

        def sample_batches(rng):
            next(remaining_epochs)
            return [torch.randn(4, 100)]

        training.train_model(
            model,
            sample_batches,
            compute_loss,
            None,
            training.OptimizerConfig(4, 0.01),
            select_compute("cpu", "fp32"),
            "key",
        )
        return model.weight

    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    expected = train_linear_model(4)
    with pytest.raises(StopIteration):
        train_linear_model(2)
    write_zeros(max(empty_cache.glob("checkpoints/*"), key=lambda path: path.stat().st_size), fraction, 2048)
    assert torch.equal(train_linear_model(4), expected) and "Resuming" not in capsys.readouterr().err


def test_least_recently_used_entry_is_evicted(empty_cache, monkeypatch):
    monkeypatch.setenv("SURGNB_CACHE_GB", "0.0035")
    for day, name in enumerate("abc"):
        get_entry(name, "frames" if name == "b" else "features")
        for path in empty_cache.glob(f"*/{compute_digest(name)}*"):
            os.utime(path, (day, day))
    get_entry("a")
    get_entry("d")
    assert list_cached_names(empty_cache, "abcd") == "acd"
    assert "3.0 MB, of at most 3.5 MB" in cache.describe_cache()


LEASE_SCRIPT = """
import numpy as np
from surgnb.core.cache import get_cached_array, compute_digest, release_memory_map
blocks = [np.ones((250, 1000), np.float32)]
arrays = [release_memory_map(get_cached_array("features", compute_digest(name), 250, lambda: blocks)) for name in "ab"]
print("holding", flush=True)
input()
"""


def test_lease_prevents_eviction_until_its_process_exits(empty_cache, monkeypatch):
    with subprocess.Popen(
        [sys.executable, "-c", LEASE_SCRIPT], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        assert process.stdout.readline().strip() == b"holding"
        monkeypatch.setenv("SURGNB_CACHE_GB", "0.0035")
        get_entry("c")
        get_entry("d")
        assert list_cached_names(empty_cache, "abcd") == "abd"
        assert "use 2.0 MB" in cache.clear_cache() and list_cached_names(empty_cache, "abcd") == "ab"
        process.kill()
    cache.clear_cache()
    assert {path for path in empty_cache.rglob("*") if path.is_file()} <= {empty_cache / "size/lock"}


def test_leased_entries_may_exceed_the_limit_until_exit(empty_cache, monkeypatch):
    monkeypatch.setenv("SURGNB_CACHE_GB", "0.0015")
    script = "import weakref; weakref.finalize(int, int)" + LEASE_SCRIPT.replace(
        "input()", "assert all(array[:].all() for array in arrays)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stderr.count("raise SURGNB_CACHE_GB") == 1 and len(list_cached_names(empty_cache, "ab")) == 1


def test_clear_cache_keeps_foreign_files_and_leased_entries(empty_cache):
    names = [
        "notes.txt",
        "features/v1.npy",
        f"features/{compute_digest('x')}.npy",
        "frames/v1/0.jpg",
        "features/v1.lock",
    ]
    names += [f"blobs/{compute_digest('y')}", f"blobs/{compute_digest('y')}.lock", "checkpoints/best.pt", "holds/a.b.c"]
    foreign_paths = {empty_cache / name for name in names}
    for path in foreign_paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("foreign")
    leased_array = release_memory_map(get_entry("a"))
    get_entry("b").filename.with_suffix(".0f.part").write_text("the temporary file of a killed job")
    cache.clear_cache()
    assert leased_array[:].all() and list_cached_names(empty_cache, "ab") == "a"
    del leased_array
    assert "Cleared 1.0 MB" in cache.clear_cache()
    assert {path for path in empty_cache.rglob("*") if path.is_file()} - {empty_cache / "size/lock"} == foreign_paths


@pytest.mark.parametrize("limit", ["lots", "-1", "nan", "1,5"])
def test_invalid_cache_limit_is_rejected(limit, monkeypatch):
    monkeypatch.setenv("SURGNB_CACHE_GB", limit)
    with pytest.raises(InputError, match="SURGNB_CACHE_GB"):
        get_entry("a")


@pytest.mark.parametrize(("limit_gb", "is_leased"), [("50", False), ("0.0001", False), ("0.00001", True)])
@pytest.mark.filterwarnings("ignore:Running jobs need more")
def test_new_entries_rarely_list_the_cache(limit_gb, is_leased, empty_cache, monkeypatch):
    monkeypatch.setenv("SURGNB_CACHE_GB", limit_gb)
    monkeypatch.setattr(cache, "_limit_exceeded", threading.Event())
    listings, list_entries, leased_arrays = [], cache._list_entries, []
    monkeypatch.setattr(cache, "_list_entries", lambda: listings.append(1) or list_entries())
    for index in range(300):
        array = get_cached_array(
            "features", compute_digest(index), 1, lambda: [np.ones((1, 218), np.float32)]
        )  # 1,000 bytes
        leased_arrays += [array] * is_leased
    assert len(listings) <= 40
    byte_count = sum(path.stat().st_size for path in empty_cache.glob("features/*.npy"))
    assert byte_count == 300_000 if is_leased else byte_count <= 1e9 * float(limit_gb)


@pytest.mark.parametrize("content", [b"", b"garbage", b"1 2 3"])
def test_corrupt_size_counter_is_recomputed(content, empty_cache, monkeypatch):
    monkeypatch.setenv("SURGNB_CACHE_GB", "0.0025")
    for name in "abc":
        get_entry(name)
        (empty_cache / "size/bytes").write_bytes(content)
    assert len(list_cached_names(empty_cache, "abc")) == 2
