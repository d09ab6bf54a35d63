import platform
import subprocess
import sys

import pytest

PROGRAM = """
import resource, sys, threading
from arena_ray.models.allocator import keep_freed_memory

def count_faults():
    if sys.argv[1] == "keep":
        keep_freed_memory()
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        held = [b"x" * size for size in (2**22,) * 32 + (3 * 2**24,)]
        del held
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

threading.Thread(target=count_faults).start()  # as Ray Train runs a worker's function
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is a setting of glibc's")
def test_freed_memory_is_used_again_without_page_faults():
    kept, returned = (int(subprocess.check_output([sys.executable, "-c", PROGRAM, x])) for x in ("keep", "return"))
    assert kept < returned / 10
