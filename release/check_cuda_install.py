"""Checks, without a GPU, that an installed CUDA wheel and a CUDA build of torch are compatible."""

import ctypes
import os
import sysconfig

import torch

from deepembed_ext.ops import native


def main() -> None:
    assert native.CUDA_LIBRARY.is_relative_to(sysconfig.get_path("platlib")), native.CUDA_LIBRARY
    assert "cuda" in native.devices, f"the CUDA kernels are {native.cuda_status}"

    ops = [op for op in torch._C._dispatch_get_all_op_names() if op.startswith("deepembed_ext::")]
    assert ops, "no ops are registered"
    missing = [op for op in ops if not torch._C._dispatch_has_kernel_for_dispatch_key(op, "CUDA")]
    assert not missing, f"no CUDA kernel is registered for {missing}"

    # The kernels look this up on their first launch, so linking does not check it.
    library = ctypes.CDLL("libtorch_cuda.so", mode=os.RTLD_LAZY | os.RTLD_NOLOAD)
    assert hasattr(library, "aoti_torch_get_current_cuda_stream"), "torch lacks the stream API"
    print(f"{len(ops)} ops are registered under torch {torch.__version__}: {native.cuda_status}")


if __name__ == "__main__":
    main()
