"""How kernels are compiled, cached and called. Each case runs in new processes, on small kernels of its own."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import betahat as bh
from betahat.kernels.jit import array, kernel

SAMPLE = """
from betahat.kernels.jit import array
from betahat.kernels.jit import kernel
from betahat.kernels.sample_factor import FACTOR

@kernel(array("float64"))
def total(values):
    result = 0.0
    for r in range(len(values)):
        result += FACTOR * values[r]
    return result
"""
RUN = """
import sys, numpy as np
from betahat.kernels.sample import total
print(total(np.arange(5.0)), "compiled" if "numba" in sys.modules else "loaded")
"""
COMPILED, LOADED = "20.0 compiled", "20.0 loaded"


class Install:
    """A copy of the package, with the sample kernel and nothing compiled."""

    def __init__(self, folder):
        self.folder, self.kernels = folder, folder / "betahat" / "kernels"
        ignored = shutil.ignore_patterns("__pycache__", "prebuilt")
        shutil.copytree(Path(bh.__file__).parent, folder / "betahat", ignore=ignored)
        (self.kernels / "sample.py").write_text(SAMPLE)
        (self.kernels / "sample_factor.py").write_text("FACTOR = 2")

    def run(self, code=RUN, **environment):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
        own = {"PYTHONPATH": self.folder, "XDG_CACHE_HOME": self.folder / "user", "PYTHONDONTWRITEBYTECODE": "1"}
        done = subprocess.run(
            [sys.executable, "-c", code], env=inherited | own | environment, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def cached(self):
        return sorted(self.folder.rglob("*.kernel"))

    def prebuild(self):
        self.run("""
from betahat.kernels import cache
from betahat.kernels import compiler
from betahat.kernels import jit
from betahat.kernels import sample
[kernel] = jit.declared
cache.write_bitcode(cache.PREBUILT, kernel.name, kernel.recipe, compiler.to_bitcode(kernel))
""")
        [bitcode] = (self.kernels / "prebuilt").iterdir()
        return bitcode


@pytest.fixture
def install(tmp_path):
    return Install(tmp_path)


def test_a_damaged_cache_compiles_again_and_is_mended(install):
    assert install.run() == COMPILED
    [file] = install.cached()
    good = file.read_bytes()
    middle = len(good) // 2
    for damaged in b"", good[:middle], good[:middle] + b"\xcc" * 64 + good[middle + 64 :]:
        file.write_bytes(damaged)
        assert install.run() == COMPILED
        assert install.run() == LOADED


@pytest.mark.skipif(os.name == "nt", reason="there is no limit on file size here")
def test_a_full_disk_costs_only_time(install):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert install.run(limit + RUN) == COMPILED
    assert not install.cached() and not list(install.folder.rglob("*.tmp"))


def test_an_install_that_cannot_be_written_uses_the_users_folder_or_none(install):
    # A file where each folder would go stops root too, which permissions do not.
    (install.kernels / "__pycache__").touch()
    assert install.run(XDG_CACHE_HOME=install.kernels / "sample.py" / "nowhere") == COMPILED
    assert not install.cached()
    assert [install.run(), install.run()] == [COMPILED, LOADED]
    assert [file.parent for file in install.cached()] == [install.folder / "user" / "betahat"]


def test_only_a_change_in_what_a_kernel_imports_compiles_it_again(install):
    chosen = {"NUMBA_CACHE_DIR": install.folder / "chosen"}
    assert install.run(**chosen) == COMPILED
    assert [file.parent for file in install.cached()] == [install.folder / "chosen" / "betahat"]
    with open(install.kernels / "gram.py", "a") as file:
        file.write("# changed\n")
    assert install.run(**chosen) == LOADED
    (install.kernels / "sample_factor.py").write_text("FACTOR = 3")
    assert install.run(**chosen) == "30.0 compiled"


def test_code_for_another_processor_is_not_loaded_even_under_this_ones_name(install):
    assert install.run(NUMBA_CPU_NAME="generic") == COMPILED
    [other] = install.cached()
    assert install.run() == COMPILED
    [own] = set(install.cached()) - {other}
    shutil.copy(other, own)
    assert install.run() == COMPILED


def test_prebuilt_bitcode_spares_numba_unless_it_cannot_be_used(install):
    bitcode = install.prebuild()
    assert install.run(NUMBA_CACHE_DIR=install.folder / "first") == LOADED
    if platform.machine() == "x86_64":
        assert install.run(NUMBA_CPU_NAME="generic") == COMPILED
    bitcode.write_bytes(bitcode.read_bytes()[:-9])
    assert install.run(NUMBA_CACHE_DIR=install.folder / "second") == COMPILED


def test_a_second_process_fits_without_numba():
    code = """
import sys, betahat as bh
data = {"x": [1, 2, 4, 3, 7, 5, 9, 6], "g": [0, 0, 0, 0, 1, 1, 1, 1], "h": [0, 1] * 4, "y": [1, 3, 2, 7, 4, 4, 8, 1]}
bh.ols("y ~ x | g + h", data, vcov="HC1").se
bh.ols_by("y ~ x", data, by="g").se
bh.ols_rolling("y ~ x", data, window=4).se
print("numba" in sys.modules)
"""
    for _ in range(2):
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=600)
    assert done.stdout.strip() == "False", done.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_fork_while_another_thread_compiles(install):
    code = """
import os, threading, numpy as np
from betahat.kernels import jit
from betahat.kernels.sample import total
compiling = threading.Event()
jit.on_compile.append(compiling.set)
threading.Thread(target=total, args=[np.ones(1)]).start()
compiling.wait()
if not (child := os.fork()):
    os._exit(int(total(np.arange(5.0))))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert install.run(code) == "20"


def test_a_kernel_lets_other_threads_run(install):
    (install.kernels / "waiting.py").write_text("""
from betahat.kernels.jit import array
from betahat.kernels.jit import kernel
from betahat.kernels.tracing import I64
from betahat.kernels.tracing import Scalar
from betahat.kernels.tracing import primitive

@primitive(int)
def swap(flag, value):
    return Scalar(flag.builder, flag.builder.atomic_rmw("xchg", flag.pointer(I64), value.value, "seq_cst"))

@kernel(array("int64"), array("int64"))
def wait(started, answer):
    swap(started, 1)
    found = 0
    while found == 0:
        found = swap(answer, 0)
    return found
""")
    code = """
import threading, time, numpy as np
from betahat.kernels.waiting import wait
started, answer = np.zeros((2, 1), np.int64)
def reply():
    while not started[0]:
        time.sleep(0.01)
    answer[0] = 7
threading.Thread(target=reply, daemon=True).start()
print(wait(started, answer))
"""
    assert install.run(code) == "7"


@kernel(array("int32"), array("float64", 2, "A"), int, float)
def _sample(whole, table, step, factor):
    count = 0
    for r in range(0, len(whole), step):
        count += whole[r]
    return count, factor * table[1, 2]


def test_arguments_and_results_of_a_kernel():
    whole, table = np.arange(5, dtype=np.int32), np.arange(24.0).reshape(4, 6)[::-1, ::2]
    whole.setflags(write=False)
    assert _sample(whole, table, 2, 0.5) == (6, 8.0)
    assert _sample(whole.view(np.recarray), table.T, np.True_, 2) == (10, 16.0)
    swapped = whole.astype(whole.dtype.newbyteorder())
    for wrong in [0, 1], None, whole[::2], whole[None], whole.astype("i8"), whole.astype("f4"), swapped:
        with pytest.raises(TypeError, match="_sample"):
            _sample(wrong, table, 1, 1.0)
    with pytest.raises(TypeError, match="_sample"):
        _sample(whole, table, 1)
    with pytest.raises(OverflowError):
        _sample(whole, table, 2**63, 1.0)
    with pytest.raises(RuntimeError, match="_sample"):
        _sample(whole, table, 0, 1.0)


def test_a_small_fit_loads_nothing_slow_that_it_does_not_need():
    code = "import sys, betahat as bh; bh.ols(X=[1, 2, 3], y=[1, 2, 2]).se; print(*sys.modules)"
    for _ in range(2):
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=600, check=True)
    assert not {"scipy", "polars", "logging", "hashlib", "betahat.sources.files"}.intersection(done.stdout.split())
