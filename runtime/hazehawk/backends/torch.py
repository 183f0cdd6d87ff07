"""PyTorch and cuDNN, for a GPU without TensorRT."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from hazehawk.backends import torch_runs
from hazehawk.backends.torch_ops import TorchGraph
from hazehawk.bundle import Stage
from hazehawk.cuda.device import DeviceTensor, Handle, Work
from hazehawk.cuda.driver import CudaDevice
from hazehawk.errors import InputError, SetupError
from hazehawk.picture import Size
from hazehawk.plan import Plan


class TorchBackend:
    input_sizes: Sequence[Size] = ()

    def __init__(self, plan: Plan, device: CudaDevice) -> None:
        if not torch_runs(plan.detector):
            raise InputError(
                f"the torch backend runs only flight's kind of detector, not {plan.options.model};"
                " use TensorRT, onnxruntime-cuda or a CPU backend"
            )
        if not torch.cuda.is_available():
            raise SetupError("the torch backend needs a CUDA build of PyTorch; this one has none")
        self._device, self._gpu = device, torch.device("cuda", 0)
        self._graphs = {s.name: TorchGraph(s.graph("fp16").read(), self._gpu) for s in plan.stages}
        torch.cuda.current_stream(self._gpu).synchronize()  # other streams will read the weights

    def bind(self, stage: Stage, image: DeviceTensor, output: DeviceTensor, stream: Handle) -> Work:
        graph, on = self._graphs[stage.name], torch.cuda.ExternalStream(int(stream), self._gpu)  # type: ignore[no-untyped-call]
        source, target = (torch.as_tensor(tensor, device=self._gpu) for tensor in (image, output))

        def work() -> None:
            with torch.cuda.stream(on), torch.backends.cudnn.flags(enabled=True, benchmark=True):
                target.copy_(graph(source))

        return work

    def capture(self, stream: Handle, work: Work) -> Work:
        """PyTorch must do the capturing, to keep the graph's working memory aside."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.ExternalStream(int(stream), self._gpu)):  # type: ignore[no-untyped-call]
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return self._device.replayer(graph.raw_cuda_graph_exec(), stream, (graph, work))
