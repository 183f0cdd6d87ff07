"""A GPU on the host, for testing the CUDA cascade's own logic.

It runs the real kernels, built for the host, and the real FP16 graphs in ONNX Runtime. Streams
advance in a random order, and vector clocks catch any access that no event orders after a
conflicting one, whichever order this run happened to take.
"""

import ctypes
import random
import threading
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from hazehawk.backends.onnxruntime import OnnxRuntimeRunner
from hazehawk.cuda import layout
from hazehawk.cuda.device import Memory

# The arguments that each kernel writes; it reads the others.
WRITES = {
    "thumbnail": [1],
    "retouch": [3],
    "compose": [5],
    "prepare": [3],
    "threshold": [2],
    "select_boxes": [3, 4],
    "prepare_rows": [3],
    "threshold_rows": [2],
    "select_rows": [3, 4],
}


class Hazard(AssertionError):
    pass


@dataclass(eq=False)
class Stream:
    clock: Counter = field(default_factory=Counter)
    queue: deque = field(default_factory=deque)
    enqueued: int = 0
    finished: int = 0

    def __int__(self):
        return id(self)


@dataclass(eq=False)
class Event:
    clock: Counter = field(default_factory=Counter)


@dataclass(eq=False)
class Block:
    array: np.ndarray
    pinned: bool
    written: tuple | None = None
    read: dict = field(default_factory=dict)


class SimulatedGpu:
    def __init__(self, kernels, seed=0, integrated=False):
        self.integrated, self.kernels = integrated, kernels
        self.random, self.lock = random.Random(seed), threading.RLock()
        self.streams, self.blocks, self.host = [], [], Counter()
        self.foreign = {}  # streams that producers name by number
        self.copied_bytes = self.most_busy_streams = 0

    def current(self):
        return self.lock

    def sweep(self):
        pass

    def allocate(self, size, pinned=False):
        array = np.frombuffer(bytearray(size), np.uint8)
        self.blocks.append(Block(array, pinned))
        return Memory(array.ctypes.data, size, array, array if pinned else None)

    def pin(self, size):
        return self.allocate(size, pinned=True)

    def check_pointer(self, pointer):
        self.block(pointer)

    def block(self, pointer):
        return next(b for b in self.blocks if 0 <= pointer - b.array.ctypes.data < b.array.size)

    def stream(self):
        self.streams.append(Stream())
        return self.streams[-1]

    def event(self, timed=False):
        return Event()

    def record(self, event, stream):
        event.clock = (self.foreign[stream] if isinstance(stream, int) else stream).clock.copy()

    def wait(self, stream, event):
        stream.clock |= event.clock

    def is_done(self, event):
        for _ in range(self.random.randrange(3)):
            self.step()
        return self.reached(event.clock)

    def finish(self, event):
        while not self.reached(event.clock):
            assert self.step(), "deadlock"
        self.host |= event.clock

    def copy(self, target, source, size, stream):
        self.copied_bytes += size
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size), [source], [target])
        if size == layout.JOB.size:  # kernels reach the frame and the history through the job
            self.block(target).job = layout.JOB.unpack(ctypes.string_at(source, size))

    def launch(self, kernel, blocks, threads, arguments, stream):
        pointers = [memory.pointer if memory else 0 for memory in arguments]
        reads, writes = [p for p in pointers if p], [pointers[i] for i in WRITES[kernel]]
        job = getattr(self.block(pointers[0]), "job", None)
        if kernel in ("thumbnail", "prepare", "prepare_rows"):
            reads += job[0:15:5]
        if kernel == "compose" and job[-2]:
            writes.append(job[-2])
        function = getattr(self.kernels, kernel)
        self.enqueue(stream, lambda: function(*map(ctypes.c_void_p, pointers)), reads, writes)

    def capture(self, stream, work):
        return work

    def enqueue(self, stream, action, reads, writes):
        stream.clock |= self.host
        after = stream.clock.copy()
        stream.enqueued += 1
        stream.clock[stream] = stream.enqueued
        for pointer, writing in [(p, False) for p in reads] + [(p, True) for p in writes]:
            block = self.block(pointer)
            earlier = [block.written] if block.written else []
            for other, tick in earlier + (list(block.read.items()) if writing else []):
                if stream.clock[other] < tick:
                    raise Hazard(
                        "a write is not ordered" if writing else "a read precedes its write"
                    )
            if writing:
                block.written, block.read = (stream, stream.enqueued), {}
            else:
                block.read[stream] = stream.enqueued
        seen = [(b, b.array.copy()) for b in map(self.block, reads) if b.pinned]
        stream.queue.append((after, action, seen))
        self.most_busy_streams = max(
            self.most_busy_streams, sum(bool(s.queue) for s in self.streams)
        )

    def reached(self, clock):
        return all(stream.finished >= tick for stream, tick in clock.items())

    def step(self):
        ready = [s for s in self.streams if s.queue and self.reached(s.queue[0][0])]
        if ready:
            stream = self.random.choice(ready)
            _, action, seen = stream.queue.popleft()
            if any(not np.array_equal(block.array, then) for block, then in seen):
                raise Hazard("the host wrote to pinned memory that the GPU had yet to read")
            action()
            stream.finished += 1
        return bool(ready)


def on_host(device, tensor):
    return np.ndarray(tensor.shape, tensor.dtype, device.block(tensor.memory.pointer).array)


def enqueue_graph(device, runner, image, output, stream):
    def run():
        on_host(device, output)[0] = runner(on_host(device, image)[0])

    device.enqueue(stream, run, [image.memory.pointer], [output.memory.pointer])


class SimulatedBackend:
    def __init__(self, device, input_sizes=()):
        self.device, self.input_sizes, self.runners = device, input_sizes, {}

    def runner(self, stage):
        if stage.name not in self.runners:
            self.runners[stage.name] = OnnxRuntimeRunner(stage.graph("fp16").read(), (0, 0), 1)
        return self.runners[stage.name]

    def output_shape(self, stage, input_wh):
        return 1, *self.runner(stage)(np.zeros((*input_wh[::-1], 3), np.uint8)).shape

    def bind(self, stage, image, output, stream):
        return lambda: enqueue_graph(self.device, self.runner(stage), image, output, stream)

    def capture(self, stream, work):
        return work
