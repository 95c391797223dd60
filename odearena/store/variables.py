"""The environment variables that change speed, and the few of them whose values are stored."""

import os
import re
from collections.abc import Iterable, Mapping

from odearena.base.privacy import is_secret_variable

XLA_OPTIONS = "--xla_backend_extra_options="
LOOP_THRESHOLD = "xla_cpu_small_while_loop_byte_threshold"
LOOP_FLAG = f"{XLA_OPTIONS}{LOOP_THRESHOLD}=1000000"
# The loop flag of a GPU. It has the card run a whole loop, where the host would start each pass.
COMMAND_BUFFERS = "--xla_gpu_enable_command_buffer"
GPU_LOOP_FLAG = f"{COMMAND_BUFFERS}=+WHILE,+CONDITIONAL"
# Each of these is a number, a switch or a list of flags. No other variable's value is stored.
RECORDED = frozenset(
    """
    ATEN_CPU_CAPABILITY CUDA_LAUNCH_BLOCKING CUDA_MODULE_LOADING CUDA_VISIBLE_DEVICES EQX_ON_ERROR
    JAX_DEBUG_INFS JAX_DEBUG_NANS JAX_DEFAULT_MATMUL_PRECISION JAX_DISABLE_JIT
    JAX_DISABLE_MOST_OPTIMIZATIONS JAX_ENABLE_COMPILATION_CACHE JAX_ENABLE_X64 JAX_PLATFORMS
    KMP_AFFINITY KMP_BLOCKTIME LD_PRELOAD MALLOC_ARENA_MAX MALLOC_MMAP_THRESHOLD_
    MALLOC_TRIM_THRESHOLD_ MKL_DYNAMIC MKL_NUM_THREADS MKL_THREADING_LAYER NPY_DISABLE_CPU_FEATURES
    NUMBA_CPU_NAME NUMBA_DISABLE_JIT NUMBA_NUM_THREADS NUMBA_OPT NUMBA_THREADING_LAYER OMP_DYNAMIC
    OMP_NUM_THREADS OMP_PLACES OMP_PROC_BIND OMP_WAIT_POLICY OPENBLAS_CORETYPE OPENBLAS_NUM_THREADS
    PYTHONDEVMODE PYTHONMALLOC PYTHONTRACEMALLOC PYTORCH_CUDA_ALLOC_CONF PYTORCH_JIT
    TORCH_COMPILE_DISABLE VECLIB_MAXIMUM_THREADS XLA_FLAGS XLA_PYTHON_CLIENT_ALLOCATOR
    XLA_PYTHON_CLIENT_MEM_FRACTION XLA_PYTHON_CLIENT_PREALLOCATE
    """.split()  # noqa: SIM905
)
_CHANGES_SPEED = re.compile(
    r"(?!KMP_DUPLICATE_LIB_OK|KMP_INIT_AT_FORK)"  # which threadpoolctl sets when it is imported
    r"(XLA|JAX|EQX|TORCH|PYTORCH|ATEN|CUDA|OMP|KMP|MKL|OPENBLAS|VECLIB|NPY|NUMBA|MALLOC)_"
    r"|LD_PRELOAD|PYTHON(MALLOC|DEVMODE|TRACEMALLOC)"
)
# These say where a machine has its cards and its libraries, and differ between batch jobs.
_OF_THE_MACHINE = ("CUDA_", "LD_PRELOAD")


def recorded_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: variables[name] for name in sorted(variables) if name in RECORDED}


def added_flags(given: Mapping[str, str], used: Mapping[str, str]) -> list[str]:
    """The settings that make JAX faster in a worker's variables, and are not in the user's."""
    added = []
    for name, flag in ((LOOP_THRESHOLD, LOOP_FLAG), (COMMAND_BUFFERS, GPU_LOOP_FLAG)):
        has_flag = name in used.get("XLA_FLAGS", "")
        is_users_own = name in given.get("XLA_FLAGS", "")
        if has_flag and not is_users_own:
            added.append(f"XLA_FLAGS={flag}")
    if (on_error := used.get("EQX_ON_ERROR")) and on_error != given.get("EQX_ON_ERROR"):
        added.append(f"EQX_ON_ERROR={on_error}")
    return added


def about_added(flags: Iterable[str]) -> list[str]:
    """A sentence that names the flags, if there are any."""
    named = " and ".join(dict.fromkeys(flags))
    return [f"odearena added {named} for the JAX backends."] if named else []


def speed_variables() -> dict[str, str]:
    """All variables of this process that may change speed. They are not for storing."""
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if _CHANGES_SPEED.match(name) and not is_secret_variable(name, value)
    }


def portable_variables() -> dict[str, str]:
    """The variables that go with the work to another machine."""
    return {k: v for k, v in speed_variables().items() if not k.startswith(_OF_THE_MACHINE)}
