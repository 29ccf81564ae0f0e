"""Replays a backbone's forward and backward passes as CUDA graphs.

A step launches about 3,000 kernels, which takes Python longer than it takes a fast GPU to run them.
`torch.cuda.make_graphed_callables` requires a single input shape, and no pinned-memory loader.
"""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusevqa.devices.hardware import Hardware


class _Capture(NamedTuple):
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph
    outputs: dict[str, Tensor]
    output_class: type
    output_gradients: list[Tensor]
    gradients: Tensor
    """The flattened gradients of `weights`, followed by those of the differentiable inputs."""
    weights: list[nn.Parameter]
    inputs: dict[str, Tensor]


class CudaGraphs:
    """Calls a transformers model in training. All its tensors must have the same first dimension.

    All shapes share one memory pool, so a call runs eagerly while a backward pass is pending.
    """

    def __init__(self, backbone: nn.Module, hardware: Hardware, *, compiled: bool = False) -> None:
        self.backbone, self.hardware, self.compiled = backbone, hardware, compiled
        self.get_last_context: Callable[[], object] = lambda: None
        self.weights = list(backbone.parameters())
        self.initial_state = self._get_weight_state()
        # A replica that aliases the weights keeps DDP's hooks on the originals out of the capture.
        memo: dict[int, Any] = {id(buffer): buffer for buffer in backbone.buffers()}
        for weight in self.weights:
            memo[id(weight)] = nn.Parameter(weight.data, weight.requires_grad)
        self.replica = copy.deepcopy(backbone, memo)
        if compiled:
            stacks = (
                module for module in self.replica.modules() if isinstance(module, nn.ModuleList)
            )
            for layer in next(stacks):
                layer.compile()
        self.stream, self.max_size = torch.cuda.Stream(), 0
        self.captures: dict[object, _Capture] = {}
        self.buffers: dict[str, Tensor] = {}

    def is_current(self) -> bool:
        """False if a callback has frozen, unfrozen or moved a weight since construction."""
        return self._get_weight_state() == self.initial_state

    def _get_weight_state(self) -> list[tuple[int, bool]]:
        return [(weight.data_ptr(), weight.requires_grad) for weight in self.weights]

    def __call__(self, **arguments: Any) -> Any:
        if hasattr(self.get_last_context(), "capture"):  # `_Replay.backward` deletes it.
            return self.backbone(**arguments)
        tensors = {name: tensor for name, tensor in arguments.items() if isinstance(tensor, Tensor)}
        first = next(iter(tensors.values()))
        row_count, padded_count = len(first), _round_up_row_count(len(first))
        if (size := padded_count * first[0].numel()) > self.max_size:
            # Smaller shapes can reuse the memory blocks of a larger one, but not the reverse.
            self.max_size, self.captures, self.buffers = size, {}, {}
        shapes = tuple((padded_count, *tensor.shape[1:]) for tensor in tensors.values())
        key = shapes, tuple(arguments)
        if key not in self.captures:
            inputs = {
                name: self._get_buffer(name, tensor, padded_count)
                for name, tensor in tensors.items()
            }
            _copy_inputs(inputs, tensors)
            for name, tensor in tensors.items():
                inputs[name].requires_grad_(tensor.requires_grad)
            self.captures[key] = self._capture(inputs, arguments)
        capture = self.captures[key]
        _copy_inputs(capture.inputs, tensors)
        sources = *capture.weights, *_filter_differentiable(tensors)
        outputs = _Replay.apply(capture, row_count, *sources)
        self.get_last_context = weakref.ref(outputs[0].grad_fn)
        return capture.output_class(**dict(zip(capture.outputs, outputs, strict=True)))

    def _capture(self, inputs: dict[str, Tensor], arguments: dict[str, Any]) -> _Capture:
        pairs = zip(self.replica.parameters(), self.weights, strict=True)
        originals = {replica: weight for replica, weight in pairs if weight.requires_grad}
        sources = [*originals, *_filter_differentiable(inputs)]

        def run_forward() -> Any:
            with self.hardware.autocast(cache_enabled=False):  # Each replay must cast again.
                return self.replica(**arguments | inputs)

        def run_backward(
            outputs: Sequence[Tensor], grad_outputs: Sequence[Tensor]
        ) -> Sequence[Tensor | None]:
            with torch.autocast("cuda", enabled=False):
                return torch.autograd.grad(outputs, sources, grad_outputs, allow_unused=True)

        if self.compiled or not self.captures:  # Warm-up and compilation cannot be captured.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            # A resumed run warms up at other steps, so this must not consume random numbers.
            with torch.random.fork_rng([self.stream.device]), torch.cuda.stream(self.stream):
                warmup_outputs = run_forward().to_tuple()
                run_backward(warmup_outputs, warmup_outputs)
                del warmup_outputs
        pool = next((capture.forward.pool() for capture in self.captures.values()), None)
        graphs = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # "thread_local" lets the loader's thread keep pinning memory.
        with torch.cuda.graph(graphs[0], pool, self.stream, "thread_local"):
            output = run_forward()
            static_outputs = {
                name: self._get_buffer(name, tensor) for name, tensor in output.items()
            }
            for name, tensor in output.items():
                static_outputs[name].copy_(tensor.detach())
        grad_outputs = [
            self._get_buffer(f"{name} gradient", tensor) for name, tensor in static_outputs.items()
        ]
        with torch.cuda.graph(graphs[1], graphs[0].pool(), self.stream, "thread_local"):
            source_gradients = run_backward(output.to_tuple(), grad_outputs)
            flat = [tensor.flatten() for tensor in source_gradients if tensor is not None]
            gradients = self._get_buffer("gradients", flat[0], sum(map(len, flat)))
            torch.cat(flat, out=gradients)
        used = [
            originals[replica]
            for replica, tensor in zip(originals, source_gradients, strict=False)
            if tensor is not None
        ]
        return _Capture(
            *graphs, static_outputs, type(output), grad_outputs, gradients, used, inputs
        )

    def _get_buffer(self, name: str, like: Tensor, row_count: int | None = None) -> Tensor:
        """Return a view of a static buffer, which is shared by all shapes that fit in it."""
        shape = torch.Size([row_count or len(like), *like.shape[1:]])
        if name not in self.buffers or len(self.buffers[name]) < shape.numel():
            self.buffers[name] = like.new_empty(shape.numel())
        return self.buffers[name][: shape.numel()].view(shape).detach()


class _Replay(torch.autograd.Function):
    """Outputs and gradients are cloned, because the next replay overwrites the static tensors."""

    @staticmethod
    def forward(context: Any, capture: _Capture, row_count: int, *_: Tensor) -> tuple[Tensor, ...]:
        context.capture, context.row_count = capture, row_count
        capture.forward.replay()
        return tuple(tensor[:row_count].clone() for tensor in capture.outputs.values())

    @staticmethod
    def backward(context: Any, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        capture, row_count = context.capture, context.row_count
        del context.capture  # A retained loss must not keep discarded graphs alive.
        for grad_output, gradient in zip(capture.output_gradients, tensors, strict=True):
            grad_output[:row_count], grad_output[row_count:] = gradient, 0
        capture.backward.replay()
        sources = [*capture.weights, *_filter_differentiable(capture.inputs)]
        chunks = capture.gradients.clone().split([tensor.numel() for tensor in sources])
        gradients = [chunk.view_as(tensor) for chunk, tensor in zip(chunks, sources, strict=True)]
        count = len(capture.weights)
        return None, None, *gradients[:count], *(tensor[:row_count] for tensor in gradients[count:])


@torch.no_grad()
def _copy_inputs(inputs: dict[str, Tensor], tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        inputs[name][: len(tensor)] = tensor
        inputs[name][len(tensor) :] = tensor[0]  # Padding with a real row avoids NaN.


def _filter_differentiable(tensors: dict[str, Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors.values() if tensor.requires_grad]


def _round_up_row_count(row_count: int) -> int:
    """Round up to five significant bits: few distinct shapes, and under 1/16 padding."""
    step = 1 << max(row_count.bit_length() - 5, 0)
    return -(-row_count // step) * step
