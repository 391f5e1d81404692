"""Python imports this as it starts, so every process under the mock gets the mock's kernels."""

import os

# The commands set this before they load PyTorch, which here is loaded first.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

from tests.mock_cuda import kernels

kernels.install()
