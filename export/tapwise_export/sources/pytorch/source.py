"""A PyTorch module or exported program as a `Source`."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from tapwise_export import overlap
from tapwise_export.compat import torch as compat
from tapwise_export.errors import ExportError
from tapwise_export.format.storage import Arrays
from tapwise_export.reference import probes
from tapwise_export.reference.steps import Step
from tapwise_export.sources import detections
from tapwise_export.sources.axes import Dynamic, input_specs, sizes_in, with_dynamic_batch
from tapwise_export.sources.options import as_arguments
from tapwise_export.sources.pytorch import fake_quantizers, nodes, reference, stepping, to_onnx, tracing
from tapwise_export.sources.pytorch.convert import convert, stored_tensors
from tapwise_export.sources.pytorch.flat import Call, Flat
from tapwise_export.sources.pytorch.snapshot import Snapshot
from tapwise_export.sources.pytorch.state import Calls
from tapwise_export.sources.pytorch.tensors import copy_module, to_torch
from tapwise_export.verify import divergence
from tapwise_export.verify.source import Capture, Differentiable, nudge_in_float64
from tapwise_export.writers.onnx.draft import Draft, refuse_complex
from tapwise_lowering.errors import InputError, TapwiseError
from tapwise_lowering.interpreter import listing
from tapwise_lowering.ir.graph import TensorSpec
from tapwise_lowering.ir.signature import shape_at
from tapwise_lowering.rules.aten.quantization import QUANTIZERS


class TorchSource(Differentiable):
    def __init__(
        self, model: torch.nn.Module, call: Call, dynamic: Dynamic, *, has_modes: bool = True
    ) -> None:
        tensors = (*model.parameters(), *model.buffers())
        if any(tensor.device.type != "cpu" for tensor in tensors):
            model = copy_module(model).cpu()  # the reference is PyTorch on the CPU
        self._flat, self._has_modes = Flat(model, call), has_modes
        self.sample, self.versions = call.sample, {"torch": str(torch.__version__)}
        self._specs = input_specs(self.sample, dynamic)
        self._decomposed: dict[bool, ExportedProgram] = {}
        self._pads = False
        """Whether its outputs are padded, after non-maximum suppression. Capture finds out."""
        self._is_quantised = False
        self._writes = False
        """Whether a call in eval mode writes to the model."""
        self._in_place = {False: False, True: True}
        """By `training`: whether a call writes into the model's arrays, as far as is known."""
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            self._warm_up()

    def capture(self) -> Capture:
        return self._inference[1]

    @cached_property
    def _inference(self) -> tuple[ExportedProgram, Capture]:
        with self._mode(training=False):  # a sample that does not fit gets PyTorch's own plain message
            effects = Calls(self._flat).examine(self.sample)
        self._writes, self._in_place[False], changes_weights, remarks = effects
        if changes_weights:  # once and for all, as by a mask: the bundle holds what a call leaves
            self._warm_up()
        try:
            program, capture = self._capture_inference()
        except TapwiseError as failure:
            if not self._writes:
                raise
            try:
                self._warm_up()  # what fills its cache cannot be traced, but the full cache is a constant
            except ExportError:
                raise failure from None
            program, capture = self._capture_inference()
        if self._writes and (sizes := next(probes.other_sizes(capture.graph, capture.traced), None)):
            with self._mode(training=False):
                inputs = probes.inputs_at(self._specs, self.sample, sizes)
                self._in_place[False] |= Calls(self._flat).check_after(self.sample, inputs)
        self._is_quantised = any(node.op in QUANTIZERS for node in capture.graph.nodes)
        self._pads = bool(detections.describe(capture.graph))
        return program, replace(capture, remarks=[*remarks, *detections.describe(capture.graph)])

    def _warm_up(self) -> None:
        """Goes on with a copy of the model that has been called once."""
        self._flat = Flat(copy_module(self._flat.model), self._flat.call)
        with _in_mode(self._flat.model, False if self._has_modes else None):
            reference.call_in_place(self._flat, [to_torch(array) for array in self.sample.values()])

    def _capture_inference(self) -> tuple[ExportedProgram, Capture]:
        with self._mode(training=False):
            program, capture = self._capture(self._specs, training=False)
        if capture.graph.random:
            drawing = filter(nodes.draws, nodes.with_inner(list(program.graph.nodes)))
            raise ExportError(
                "the model draws random numbers in eval mode, so no export can be compared with it:"
                + listing(map(nodes.locate, drawing))
            )
        return program, capture

    def capture_training(self) -> Capture:
        return self._training[1]

    @cached_property
    def _training(self) -> tuple[ExportedProgram, Capture]:
        if not self._has_modes:
            raise ExportError("an exported program holds one mode only; export the module to train it")
        program, capture = self._capture_training()
        with self._calling(training=True):
            # The sample's own values, since the model may refuse others.
            shapes = {spec.name: shape_at(spec, capture.traced) for spec in capture.graph.inputs}
            inputs = {name: np.resize(self.sample[name], shape) for name, shape in shapes.items()}
            self._in_place[True] = Calls(self._flat, training=True).examine(inputs).in_place
        return program, capture

    def _capture_training(self) -> tuple[ExportedProgram, Capture]:
        with self._mode(training=True):
            if (batched := with_dynamic_batch(self._specs)) != self._specs:
                with suppress(TapwiseError):  # the model fixes its batch size
                    return self._capture(batched, training=True)
            return self._capture(self._specs, training=True, unless_like=self._inference)

    def _capture(
        self,
        specs: Sequence[TensorSpec],
        training: bool,
        unless_like: tuple[ExportedProgram, Capture] | None = None,
    ) -> tuple[ExportedProgram, Capture]:
        sizes = sizes_in(specs, self.sample)
        traced = {axis: max(size, 2) for axis, size in sizes.items()}  # 0 and 1 would be taken as static
        inputs = self.sample if traced == sizes else probes.inputs_at(specs, self.sample, traced)
        program = tracing.trace(self._flat, specs, inputs)
        if (
            unless_like
            and not program.constants
            and program.graph_module.code == unless_like[0].graph_module.code
        ):
            return unless_like
        decomposed = tracing.decompose(program)
        capture = convert(decomposed, self._flat, specs, traced)
        graph = detections.with_padding(capture.graph, capture.weights, inputs)
        self._decomposed[training] = decomposed
        return program, replace(capture, graph=graph)

    def to_onnx(self) -> Draft:
        program, capture = self._inference
        refuse_complex(capture.graph)
        decomposed = self._decomposition(training=False)
        del self._decomposed[False]  # the exporter changes it
        draft = to_onnx.draft(program, decomposed, stored_tensors(program, self._flat.model)[2])
        detections.pad_in_onnx(capture.graph, draft.model)
        return draft

    def run(self, inputs: Arrays) -> Arrays:
        with self._calling(training=False):
            outputs = reference.run(self._flat, inputs)[0]
        return detections.pad(self.capture().graph, inputs, outputs) if self._pads else outputs

    def run_training(self, inputs: Arrays) -> tuple[Arrays, Arrays]:
        with self._calling(training=True):
            outputs, buffers = reference.run(self._flat, inputs)
        return detections.pad(self.capture_training().graph, inputs, outputs), buffers

    def gradients(self, inputs: Arrays, grads: Arrays, wrt: Sequence[str]) -> Arrays:
        with self._calling(training=False):
            return reference.gradients(self._flat, inputs, grads, wrt)

    def locate(self, inputs: Arrays, tolerance: float | None, platform: str | None, training: bool) -> str:
        capture = self.capture_training() if training else self.capture()
        return divergence.in_graph(capture, inputs, self.steps(inputs, training), tolerance, platform)

    def steps(self, inputs: Arrays, training: bool = False) -> Iterator[Step]:
        return stepping.steps(self._decomposition(training), inputs)

    def _decomposition(self, training: bool) -> ExportedProgram:
        """Decomposing again gives the same names."""
        program, _ = self._training if training else self._inference
        if training not in self._decomposed:
            self._decomposed[training] = tracing.decompose(program)
        return self._decomposed[training]

    def values(self, inputs: Arrays, nodes: Collection[str], training: bool) -> Arrays:
        return {
            step.node.name: step.value for step in self.steps(inputs, training) if step.node.name in nodes
        }

    def own_gradients(self) -> list[str]:
        with self._calling(training=False):
            return reference.own_gradients(self._flat, self.sample)

    def in_float64(self, nudges: Arrays | None = None) -> "TorchSource":
        nudges = nudges or {}
        model = copy_module(self._flat.model).double()
        for name, parameter in model.named_parameters():
            parameter.data += torch.as_tensor(nudges.get(name, 0))
        call = copy.copy(self._flat.call)
        call.sample = nudge_in_float64(self.sample, nudges)
        fake_quantizers.unfuse(model)
        wide = TorchSource(model, call, {}, has_modes=self._has_modes)
        wide._pads = self._pads
        return wide

    @contextmanager
    def _calling(self, training: bool) -> Iterator[None]:
        """Captured weights share the model's memory, so no check may be running while it writes there."""
        overlap.give_way()
        if self._in_place[training]:
            overlap.settle()
        # PyTorch's threads spin while they wait for one that XLA has taken the core from. Their number
        # can change a rounding though, and so tip a quantiser.
        usual = torch.get_num_threads()
        torch.set_num_threads(max(1, usual // 2) if overlap.is_busy() and not self._is_quantised else usual)
        try:
            with self._mode(training):
                yield
        finally:
            torch.set_num_threads(usual)

    @contextmanager
    def _mode(self, training: bool) -> Iterator[None]:
        """Whatever is done to the model inside is undone."""
        model = self._flat.model
        before = Snapshot(model, parameters=training or self._writes)
        # A model handed over in training mode keeps the parts that its owner froze.
        keeps_mode = not self._has_modes or (training and model.training)
        try:
            with _in_mode(model, None if keeps_mode else training):
                yield
        finally:
            before.restore()


@contextmanager
def _in_mode(model: torch.nn.Module, training: bool | None) -> Iterator[None]:
    before = {module: module.training for module in model.modules()}
    try:
        if training is not None:
            model.train(training)
        yield
    finally:
        for module, was_training in before.items():
            module.training = was_training


def from_model(
    model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic: Dynamic | None
) -> TorchSource:
    """The source for a module or an ExportedProgram. A program brings its own sample and dynamic axes."""
    positional = as_arguments(args)
    if isinstance(model, ExportedProgram):
        return _from_program(model, positional, kwargs or {}, dynamic)
    model = getattr(model, compat.COMPILED, model)  # torch.compile wraps the module
    return TorchSource(model, Call(model, positional, kwargs or {}), dynamic or {})


def _from_program(
    program: ExportedProgram, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic: Dynamic | None
) -> TorchSource:
    if not args and not kwargs:
        if program.example_inputs is None:
            raise InputError("the exported program holds no example inputs, so it needs a sample")
        args, kwargs = program.example_inputs
    module = program.module()
    call = Call(module, args, kwargs)
    if not dynamic:
        values = [
            node.meta["val"]
            for node in program.graph.find_nodes(op="placeholder")
            if node.name in program.graph_signature.user_inputs
        ]
        fakes = [value for value in values if isinstance(value, torch.Tensor)]
        dynamic = {
            name: {
                axis: f"{name}_{axis}" for axis, size in enumerate(fake.shape) if not isinstance(size, int)
            }
            for name, fake in zip(call.sample, fakes, strict=True)
        }
    return TorchSource(module, call, dynamic, has_modes=False)
