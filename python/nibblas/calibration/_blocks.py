"""Takes the float model and the quantized one through the text side by side, a block at a time."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor
from torch.nn import Parameter

from .. import Plan, Quantized, Weight, pack
from .._formats import describe
from ._kernels import is_quicker_packed
from ._layers import Layers, Part
from ._passes import Pass, PausedModel, checked
from ._replay import Replay, make_restartable
from ._rounding import Planes, global_scale, join, round_matrix
from ._sensitivity import Sensitivity
from ._targets import Inputs, Target
from ._tracing import Depths, Matrix, Trace
from ._work import Work

_BATCH_TOKENS = 1024
_MOST_PACKED_BITS = 4  # beside finer weights, the errors of 8-bit activations would show


class Rounder:
    """Attributes:
    done: The layers that are quantized, as views of files in the work folder.
    """

    def __init__(
        self, model: PausedModel, layers: Layers, plan: Plan, sensitivity: Sensitivity, work: Work
    ) -> None:
        self._model, self._layers, self._sensitivity, self._work = model, layers, sensitivity, work
        self._planned = {layer.name: layer for layer in plan.layers}
        self._fused: dict[tuple[int, int | None], list[Part]] = defaultdict(list)
        for part in layers:
            self._fused[self._planned[part.layer].fused, part.expert].append(part)
        self.done = {name: self._read(name) for name in layers.parts if name in work}

    def run(self, windows: Tensor, progress: Callable[[int, int], object]) -> None:
        """Blocks that are done only pass the text on. `progress` counts the layers' weights."""
        total = sum(self._planned[name].nbytes for name in self._layers.parts)

        def report() -> None:
            progress(sum(self._planned[name].nbytes for name in self.done), total)

        report()
        if len(self.done) == len(self._layers.parts):
            return
        exact, seen = self._model.start(windows, _BATCH_TOKENS), self._start_quantized(windows)
        self._model.release_ends()
        while call := exact[0].call:
            outputs = self._round_block(call.block, exact, seen, report)
            self._model.release()
            report()
            if call.block == len(self._model.blocks) - 1:
                break
            for each, output in zip(exact + seen, outputs, strict=True):
                each.resume(output)

    def _start_quantized(self, windows: Tensor) -> list[Pass]:
        """Round the embedding and the head, and start from the rounded embedding."""
        outer = self._model.outer(self._layers.parameters)
        layers = self._layers.within(outer)
        for name, (part, *others) in layers.items():
            hessian = self._sensitivity.hessian(part.place.parameter)
            if name not in self.done and not others and hessian is not None:
                self._keep([part], [self._round(part, Target(hessian, None, False))])
        embedding = self._model.model.get_input_embeddings()
        original = embedding.weight
        for name, (part, *_) in layers.items():
            if name in self.done and outer[part.place.parameter] is original:
                embedding.weight = Parameter(original.clone(), requires_grad=False)
                part.fill(embedding.weight, self.done[name])
        passes = self._model.start(windows, _BATCH_TOKENS)
        embedding.weight = original
        return passes

    def _round_block(
        self, index: int, exact: list[Pass], seen: list[Pass], report: Callable[[], None]
    ) -> list[object]:
        """Return the block's outputs, in the float model and then in the quantized one."""
        parameters = self._model.owned_by(index, self._layers.parameters)
        layers = self._layers.within(parameters)
        done = [part for name in layers if name in self.done for part in layers[name]]
        layers = {name: parts for name, parts in layers.items() if name not in self.done}

        block, weights = self._model.load(index, parameters)
        floats = self._layers.oriented(weights)
        outputs: list[object] = []
        traces, depths = [Trace(floats) for _ in exact], Depths(floats)
        for trace, each in zip(traces, exact, strict=True):
            output = trace.run(block, each.waiting, None if outputs else depths)
            outputs.append(checked(output, index))

        block, weights = self._model.load(index, parameters, writable=True)
        rounded = self._layers.oriented(weights)
        packed = self._fill(rounded, done)
        make_restartable(block)
        unrounded = {part.matrix for parts in layers.values() for part in parts}
        replays = [Replay(rounded, trace, unrounded, packed) for trace in traces]
        for replay, each in zip(replays, seen, strict=True):
            replay.start(block, each.waiting)
        for stage in _stages(layers, depths.of):
            groups = _by_input(stage, traces)
            self._round_stage(stage, groups, _gather(groups, floats, traces, replays))
            packed |= self._fill(rounded, stage)
            unrounded -= {part.matrix for part in stage}
            report()
        outputs += [replay.advance(()) for replay in replays]
        for module in block.modules():
            del module.forward  # a cycle, which would keep the weights in memory
        return outputs

    def _fill(self, weights: Mapping[str, Tensor], parts: Sequence[Part]) -> dict[Matrix, Weight]:
        """Write the rounded values, and return the matrices that should multiply packed."""
        packed = {}
        for part in parts:
            weight, layer = weights[part.place.parameter], self.done[part.layer]
            part.fill(weight, layer)
            is_whole = isinstance(part.place.rows, slice) and layer.shape[-2] == weight.shape[-2]
            is_coarse = describe(layer.format).bits <= _MOST_PACKED_BITS
            if is_whole and is_coarse and is_quicker_packed(weight):
                packed[part.matrix] = pack(part.of(layer))
        return packed

    def _round_stage(
        self, stage: list[Part], groups: Mapping[Matrix, list[Part]], inputs: dict[Matrix, Inputs]
    ) -> None:
        results: dict[tuple[str, int | None], Planes] = {}
        for leader, parts in groups.items():
            target = inputs.pop(leader).solve() if leader in inputs else None
            results |= {(part.layer, part.expert): self._round(part, target) for part in parts}
        for name in dict.fromkeys(part.layer for part in stage):
            parts = self._layers.parts[name]
            self._keep(parts, [results.pop((name, part.expert)) for part in parts])

    def _stored(self, part: Part) -> Tensor:
        return part.place.select(self._model.stored(part.place.parameter))

    def _round(self, part: Part, target: Target | None) -> Planes:
        layer, weights, rows = self._planned[part.layer], self._stored(part), part.place.rows
        scale = global_scale(layer.format, map(self._stored, self._fused[layer.fused, part.expert]))
        if target is None:
            return round_matrix(weights, layer, scale)
        curvature = self._sensitivity.curvature(part.place.parameter)
        curvature = None if curvature is None else curvature[rows][:, rows]
        return round_matrix(target.aim(weights, rows), layer, scale, target.hessian, curvature)

    def _keep(self, parts: Sequence[Part], planes: Sequence[Planes]) -> None:
        name = parts[0].layer
        self._work[name] = planes[0] if parts[0].expert is None else join(planes)
        self.done[name] = self._read(name)

    def _read(self, name: str) -> Quantized:
        return Quantized(self._planned[name].format, self._planned[name].shape, **self._work[name])


def _stages(layers: Mapping[str, list[Part]], depths: Mapping[str, int]) -> list[list[Part]]:
    """Group the layers so that each group's inputs depend only on the groups before it."""
    stages: dict[int, list[Part]] = defaultdict(list)
    for parts in layers.values():
        stages[max(depths.get(part.place.parameter, 0) for part in parts)] += parts
    return [stages[depth] for depth in sorted(stages)]


def _by_input(parts: list[Part], traces: list[Trace]) -> dict[Matrix, list[Part]]:
    """Group the parts that multiply the same rows, as q, k and v do, under the first's matrix."""
    groups: dict[object, list[Part]] = defaultdict(list)
    for part in parts:
        given = (trace.inputs.get(part.matrix) for trace in traces)
        groups[tuple(x is not None and (x.data_ptr(), x.shape) for x in given)].append(part)
    return {group[0].matrix: group for group in groups.values()}


def _gather(
    groups: Mapping[Matrix, list[Part]],
    floats: Mapping[str, Tensor],
    traces: list[Trace],
    replays: list[Replay],
) -> dict[Matrix, Inputs]:
    """An expert that no token chose gets no entry. The traces let go of what has been added."""
    gathered: dict[Matrix, Inputs] = {}
    for exact, seen in zip(traces, replays, strict=True):
        if not (wanted := [matrix for matrix in groups if matrix in exact.inputs]):
            continue
        seen.advance(wanted)
        for matrix in filter(seen.inputs.__contains__, wanted):
            if matrix not in gathered:
                weights = floats[matrix.parameter]
                weights = weights if matrix.expert is None else weights[matrix.expert]
                is_alone = all(part.matrix == matrix for part in groups[matrix])
                gathered[matrix] = Inputs(weights if is_alone else None, matrix in exact.added)
            residuals = exact.residuals[matrix], seen.residuals[matrix]
            gathered[matrix].add(exact.inputs[matrix], seen.inputs.pop(matrix), residuals)
        for part in (part for matrix in wanted for part in groups[matrix]):
            exact.inputs.pop(part.matrix, None)
            exact.residuals.pop(part.matrix, None)
    return gathered
