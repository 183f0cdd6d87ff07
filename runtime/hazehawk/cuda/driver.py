"""The first GPU, through the CUDA driver, in the primary context that other libraries share."""

from __future__ import annotations

import ctypes
import logging
import os
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

from hazehawk.cuda.device import BrokenGpuError, Handle, Memory, Work
from hazehawk.errors import InputError, SetupError

log = logging.getLogger("hazehawk")

KERNELS = Path(__file__).with_name("kernels.cu")
DEVICE_FILES = ("/dev/nvidia0", "/dev/nvhost-gpu")  # the second is Jetson's
_ATTRIBUTE = cu.CUdevice_attribute


def checked(outcome: tuple[Any, ...]) -> Any:
    """A binding's result, without its status."""
    if outcome[0]:
        raise SetupError(f"CUDA failed with {outcome[0].name}; hazehawk doctor may say why")
    return outcome[1] if len(outcome) == 2 else outcome[1:]


@cache
def compile_kernels(capability: int) -> bytes:
    """Machine code for one architecture, such as 87. Needs NVRTC but no GPU."""
    try:
        program = checked(nvrtc.nvrtcCreateProgram(KERNELS.read_bytes(), b"kernels.cu", 0, [], []))
    except RuntimeError as error:
        raise SetupError(f"NVRTC is missing ({type(error).__name__})") from None
    try:
        target = f"--gpu-architecture=sm_{capability}".encode()
        if nvrtc.nvrtcCompileProgram(program, 1, [target])[0]:
            text = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, text))
            raise SetupError(f"NVRTC cannot compile for sm_{capability}: {text[:-1].decode()}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _is_absent(status: Any) -> bool:
    """A driver that finds no GPU behind a device file has lost it, unless told to hide it."""
    if status == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        return "CUDA_VISIBLE_DEVICES" in os.environ or not any(map(os.path.exists, DEVICE_FILES))
    return status is None or bool(status == cu.CUresult.CUDA_ERROR_STUB_LIBRARY)


class _Owned:
    """A driver object that is destroyed with its last reference."""

    def __init__(self, device: CudaDevice, raw: Any, destroy: Callable[[Any], object]) -> None:
        self.raw = raw
        weakref.finalize(self, device.bury, raw, destroy).atexit = False

    def __int__(self) -> int:
        return int(self.raw)


class CudaDevice:
    def __init__(self) -> None:
        """Raises `BrokenGpuError`, or a plain `SetupError` if this machine has no GPU to use."""
        try:
            (status,) = cu.cuInit(0)
        except RuntimeError:  # there is no driver library
            status = None
        if _is_absent(status):
            raise SetupError(
                "no NVIDIA GPU was found; install its driver, and check that nvidia-smi lists it"
            )
        try:
            checked((status,))
            self._open()
        except SetupError as error:
            message = f"the NVIDIA GPU cannot be used: {error}"
            log.warning("%s", message)  # whoever catches this may go on with the CPU
            raise BrokenGpuError(message) from None

    def _open(self) -> None:
        device = checked(cu.cuDeviceGet(0))
        self.name: str = checked(cu.cuDeviceGetName(128, device)).partition(b"\0")[0].decode()
        major, minor, integrated = (
            checked(cu.cuDeviceGetAttribute(attribute, device))
            for attribute in (
                _ATTRIBUTE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                _ATTRIBUTE.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                _ATTRIBUTE.CU_DEVICE_ATTRIBUTE_INTEGRATED,
            )
        )
        self.capability: int = 10 * major + minor
        self.integrated = bool(integrated)
        self.driver_version: int = checked(cu.cuDriverGetVersion())
        self._context = checked(cu.cuDevicePrimaryCtxRetain(device))
        self._module: Any = None
        self._dead: list[tuple[Any, Callable[[Any], object]]] = []

    def current(self) -> CudaDevice:
        return self

    def __enter__(self) -> None:
        checked(cu.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def bury(self, raw: Any, destroy: Callable[[Any], object]) -> None:
        """Freeing waits for the GPU and is illegal in a capture, so it waits for `sweep`."""
        self._dead.append((raw, destroy))

    def sweep(self) -> None:
        while self._dead:
            raw, destroy = self._dead.pop()
            destroy(raw)

    def allocate(self, size: int) -> Memory:
        owner = _Owned(self, checked(cu.cuMemAlloc(size)), cu.cuMemFree)
        stream = cu.CUstream(cu.CU_STREAM_PER_THREAD)
        checked(cu.cuMemsetD8Async(owner.raw, 0, size, stream))
        checked(cu.cuStreamSynchronize(stream))
        return Memory(int(owner), size, owner)

    def pin(self, size: int) -> Memory:
        # With unified addressing, which every 64-bit platform has, both sides use one pointer.
        pointer = checked(cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_DEVICEMAP))
        block: Any = (ctypes.c_ubyte * size).from_address(pointer)
        block.owner = _Owned(self, pointer, cu.cuMemFreeHost)  # every NumPy view keeps it alive
        return Memory(pointer, size, block, np.frombuffer(block, np.uint8))

    def check_pointer(self, pointer: int) -> None:
        status, context = cu.cuPointerGetAttribute(
            cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT, pointer
        )
        # Memory from a stream-ordered pool belongs to no context.
        if status or int(context) not in (0, int(self._context)):
            raise InputError(
                "the frame is not in the first GPU's primary context;"
                " with PyCUDA, import pycuda.autoprimaryctx instead of pycuda.autoinit"
            )

    def stream(self) -> Handle:
        flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        return _Owned(self, checked(cu.cuStreamCreate(flags)), cu.cuStreamDestroy)

    def event(self, *, timed: bool = False) -> Handle:
        flags = (
            cu.CUevent_flags.CU_EVENT_DEFAULT if timed else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        )
        if self.integrated:  # an aircraft cannot spare a core to spin on
            flags |= cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC
        return _Owned(self, checked(cu.cuEventCreate(flags)), cu.cuEventDestroy)

    def record(self, event: Handle, stream: Handle) -> None:
        checked(cu.cuEventRecord(event.raw, stream if isinstance(stream, int) else stream.raw))

    def wait(self, stream: Handle, event: Handle) -> None:
        checked(cu.cuStreamWaitEvent(stream.raw, event.raw, 0))

    def is_done(self, event: Handle) -> bool:
        return bool(cu.cuEventQuery(event.raw)[0] != cu.CUresult.CUDA_ERROR_NOT_READY)

    def finish(self, event: Handle) -> None:
        checked(cu.cuEventSynchronize(event.raw))

    def elapsed_ms(self, start: Handle, end: Handle) -> float:
        return float(checked(cu.cuEventElapsedTime(start.raw, end.raw)))

    def copy(self, target: int, source: int, size: int, stream: Handle) -> None:
        checked(cu.cuMemcpyAsync(target, source, size, stream.raw))

    def launch(
        self,
        kernel: str,
        blocks: int,
        threads: int,
        arguments: Sequence[Memory | None],
        stream: Handle,
    ) -> None:
        if self._module is None:
            self._module = checked(cu.cuModuleLoadData(compile_kernels(self.capability)))
        function = checked(cu.cuModuleGetFunction(self._module, kernel.encode()))
        pointers = tuple(memory.pointer if memory else 0 for memory in arguments)
        parameters = pointers, (ctypes.c_void_p,) * len(pointers)
        checked(
            cu.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream.raw, parameters, 0)
        )

    def capture(self, stream: Handle, work: Work) -> Work:
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        checked(cu.cuStreamBeginCapture(stream.raw, mode))
        try:
            work()
        finally:
            ended = cu.cuStreamEndCapture(stream.raw)
        graph = _Owned(self, checked(ended), cu.cuGraphDestroy)
        ready = _Owned(self, checked(cu.cuGraphInstantiate(graph.raw, 0)), cu.cuGraphExecDestroy)
        return self.replayer(ready.raw, stream, (ready, work))

    def replayer(self, executable: Any, stream: Handle, owner: object) -> Work:
        """Launches an instantiated graph, and keeps alive the `owner` of what it uses."""
        executable = cu.CUgraphExec(int(executable))

        def replay(_: object = owner) -> None:
            checked(cu.cuGraphLaunch(executable, stream.raw))

        return replay


def open_device() -> CudaDevice:
    """The driver is asked once in a process, whatever its answer."""
    if isinstance(outcome := _probe(), SetupError):
        raise outcome.with_traceback(None)
    return outcome


@cache
def _probe() -> CudaDevice | SetupError:
    try:
        return CudaDevice()
    except SetupError as error:
        return error
