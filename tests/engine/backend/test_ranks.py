"""Real processes share calls. A launch is slow, so one runs all the cases of ranks_worker.py."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.marks import slow
from tests.support.ranks_worker import CASES


@pytest.mark.parametrize("count", [2, slow(3)])
def test_ranks_share_calls(count):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*command, "-m", "tests.support.ranks_worker"],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    outcomes = [o for rank in json.loads(done.stdout.splitlines()[-1]) for o in rank.values()]
    assert outcomes == ["passed"] * count * len(CASES), "\n".join(set(outcomes))
