"""Recognising out-of-memory errors, and giving memory back after one."""

import ctypes
import gc
import platform
import sys

_PHRASES = (
    "out of memory",  # CUDA, ROCm, MPS and XPU allocators and runtimes
    "alloc_failed",  # cuBLAS, hipBLAS, cuDNN, MIOpen
    "allocation_failed",
    "hiperroroutofmemory",
    "miopenstatusallocfailed",
    "out_of_device_memory",  # XPU runtime
    "out_of_host_memory",
    "invalid buffer size",  # MPS
    "can't allocate memory",  # CPU
    "cannot allocate memory",
    "not enough memory",  # CPU on Windows
    "bad_alloc",
    "could not create a primitive$",  # oneDNN; its longer "... descriptor" message is a real error
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    message = str(error).lower().strip() + "$"
    return isinstance(error, RuntimeError) and any(phrase in message for phrase in _PHRASES)


def release_memory() -> None:
    """Hand unused memory back to the device and the operating system."""
    gc.collect()
    torch = sys.modules.get("torch")
    if torch is not None and torch.accelerator.is_available():
        torch.get_device_module().empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
