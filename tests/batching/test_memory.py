import pytest
import torch

from deburr.batching import is_out_of_memory, parse_size
from deburr.batching.memory import cgroup_room


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("XPU"), True),
        (MemoryError(), True),
        (torch.AcceleratorError("CUDA error: out of memory"), True),
        (RuntimeError("HIP out of memory. Tried to allocate 2 GiB"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (RuntimeError("MPS backend out of memory"), True),
        (RuntimeError("Invalid buffer size: 20 GB"), True),
        (RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes"), True),
        (RuntimeError("could not create a primitive"), True),
        (RuntimeError("could not create a primitive descriptor for a matmul"), False),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (ValueError("the prompt says out of memory"), False),
    ],
)
def test_recognises_out_of_memory(error, expected):
    assert is_out_of_memory(error) == expected


def test_sizes():
    assert [parse_size(size) for size in ("6GB", "1.5 gib", "512M", 7)] == [6 * 10**9, 3 << 29, 512 * 10**6, 7]


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/jobs/mine", "jobs", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/jobs/mine",
            "memory/jobs",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_parent_cgroup_limit_counts_and_page_cache_does_not(tmp_path, line, folder, files):
    (tmp_path / "cgroup").write_text(f"1:cpu:/other\n{line}\n")
    (tmp_path / folder / "mine").mkdir(parents=True)
    (tmp_path / folder / "mine" / "memory.max").write_text("max\n")
    for name, text in ((files[0], "1000\n"), (files[1], "900\n"), ("memory.stat", f"anon 5\n{files[2]} 300\n")):
        (tmp_path / folder / name).write_text(text)
    assert list(cgroup_room(tmp_path / "cgroup", tmp_path)) == [400]
