"""The elementwise part of an LSTM cell, which eager runs as one operator on a GPU."""

from __future__ import annotations

from typing import Any

from compilebackend.passes.ir.arrays import Array
from compilebackend.passes.ir.index import Index
from compilebackend.passes.ir.values import Expr, compute_dtype, const
from compilebackend.passes.lowering.builder import Builder
from compilebackend.passes.lowering.ops import formulas as f
from compilebackend.passes.lowering.ops.assembly import joined
from compilebackend.passes.lowering.registry import lowers

GATES = 4  # input, forget, cell and output, side by side


def _gates(x: Array, width: Any) -> list[Array]:
    return [x.narrow(x.rank - 1, gate * width, width) for gate in range(GATES)]


@lowers("_thnn_fused_lstm_cell")
def lstm_cell(cx: Builder, from_input: Array, from_hidden: Array, state: Array, *biases: Any) -> list[Array]:
    """Gives the new hidden state, the new cell state and the activated gates."""
    terms = [from_input, from_hidden, *(bias for bias in biases if bias is not None)]
    wide = compute_dtype(state.dtype)
    total = cx.compute(from_input.shape, wide, lambda at: f.total([term.at(at) for term in terms]))

    def activated(gate: Array, is_cell: bool) -> Array:
        return cx.compute(gate.shape, wide, lambda at: (f.tanh if is_cell else f.sigmoid)(gate.at(at)))

    gates = [activated(gate, n == 2) for n, gate in enumerate(_gates(total, state.shape[1]))]
    admit, forget, cell, output = gates
    new = cx.compute(state.shape, wide, lambda at: forget.at(at) * state.at(at) + admit.at(at) * cell.at(at))
    return [cx.result(lambda at: output.at(at) * f.tanh(new.at(at))), new, joined(cx, gates, 1, cx.outs[2])]


@lowers("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(cx: Builder, of_hidden: Array | None, of_state: Array | None, *saved: Any) -> Any:
    """Gives the gradients of the gates, of the old cell state and of the bias."""
    old, new, gates = saved[:3]
    admit, forget, cell, output = _gates(gates, old.shape[1])
    given = lambda grad, at: const(0, old.dtype) if grad is None else grad.at(at)
    slope = lambda gate, at: gate.at(at) * (1 - gate.at(at))

    def of_new(at: list[Index]) -> Expr:
        squashed = f.tanh(new.at(at))
        return given(of_hidden, at) * output.at(at) * (1 - squashed * squashed) + given(of_state, at)

    bodies = (
        lambda at: of_new(at) * cell.at(at) * slope(admit, at),
        lambda at: of_new(at) * old.at(at) * slope(forget, at),
        lambda at: of_new(at) * admit.at(at) * (1 - cell.at(at) * cell.at(at)),
        lambda at: given(of_hidden, at) * f.tanh(new.at(at)) * slope(output, at),
    )
    of_gates = joined(cx, [cx.compute(old.shape, old.dtype, body) for body in bodies], 1, cx.out)
    of_old = cx.result(lambda at: of_new(at) * forget.at(at), 1)
    return [of_gates, of_old, cx.sum(of_gates.shape, [0], of_gates.at)]
