"""Garbage collections pass over the objects that existed before the work began."""

import gc
import subprocess
import sys

import torch

from gigatrain.distributed.garbage import short_collections

COLLECTING = """
import gc, weakref
from gigatrain.distributed.garbage import short_collections

class Cycle:
    def __init__(self):
        self.itself = self

old = Cycle()
gone = weakref.ref(old)
with short_collections():
    assert not any(found is old for found in gc.get_objects())
    del old
    new = weakref.ref(Cycle())
    gc.collect()
    assert gone() and not new()
gc.collect()
assert not gone()
"""


def test_collections_pass_over_older_objects_which_are_freed_afterwards():
    subprocess.run([sys.executable, "-c", COLLECTING], check=True)


def test_objects_that_the_program_has_frozen_stay_so():
    with short_collections():  # conftest.py has frozen the libraries
        pass
    assert not any(found is vars(torch) for found in gc.get_objects())
