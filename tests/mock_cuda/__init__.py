"""A mock GPU, so that the CUDA path runs on a machine that has none.

Tensors on it are really `cuda`. The allocator, pinned memory, streams, events, autocast, the choice
of attention kernels and autograd's threads are PyTorch's own. Below them, `runtime.c` stands in for
the CUDA runtime, and `kernels.py` computes every operator on the CPU.

It has no real kernels, workspace, NCCL or timings, and its streams never overlap. So a result on
it is never a GPU result.
"""
