"""A CUDA driver library whose functions succeed and do nothing, unless Python answers for them.

It must be loaded before anything in the process has asked for the real one.
"""

import ctypes
import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import triton

# No function that Triton calls has more arguments, and each is an integer or a pointer.
_WORDS = [f"a{n}" for n in range(14)]
_FUNCTION = "int (*answer_{0})(); int {0}({1}) {{ return answer_{0} ? answer_{0}({2}) : 0; }}\n"
_INVALID_VALUE = 1


@cache
def load():
    callers = (Path(triton.__file__).parent / "backends/nvidia").glob("driver.*")
    names = {name for path in callers for name in re.findall(r"\bcu[A-Z]\w+", path.read_text())}
    names |= {f"{name}_v2" for name in names}  # as cuda.h renames some
    parameters, arguments = ", ".join(f"long {word}" for word in _WORDS), ", ".join(_WORDS)
    source = "".join(_FUNCTION.format(name, parameters, arguments) for name in names)
    folder = tempfile.TemporaryDirectory()
    path = Path(folder.name, "libcuda.so.1")
    flags = "-std=c11", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-"
    subprocess.run([os.environ.get("CC", "cc"), *flags], input=source, text=True, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = folder.name
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.folder = folder  # Triton links against it for as long as the process lives
    return library


@contextmanager
def answering(name, function):
    """`function`'s annotations are its C types. It refuses a call by returning False."""
    types = [kind for parameter, kind in function.__annotations__.items() if parameter != "return"]

    @ctypes.CFUNCTYPE(ctypes.c_int, *types)
    def answer(*arguments):
        return _INVALID_VALUE if function(*arguments) is False else 0

    slot = ctypes.c_void_p.in_dll(load(), f"answer_{name}")
    before, slot.value = slot.value, ctypes.cast(answer, ctypes.c_void_p).value
    try:
        yield
    finally:
        slot.value = before
