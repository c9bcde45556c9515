"""Recurrent layers that run as one operator: the products with their weights, at every token."""

from functools import partial
from math import prod
from typing import Any

from stepscope.costs.arguments import Tensor, bytes_of
from stepscope.costs.formulas.matmul import suit_tensor_cores
from stepscope.costs.model import Family, OpCost, costs

_recurrent = partial(costs, Family.RECURRENT)
_GATES = (1, 1, 4, 3)  # by mode: ReLU, tanh, LSTM and GRU


def _through(input: Tensor, weights: int, width: int, passes: int) -> OpCost:
    """Backward makes a pass for the gradient of the input, and one for that of the weights."""
    tokens = prod(input.shape[:-1])
    moved = passes * (input.nbytes + (weights + tokens * width) * input.itemsize)
    sizes = {"tokens": tokens, "input": input.shape[-1], "output": width}
    aligned = suit_tensor_cores(input, input.shape[-1], width)
    return OpCost(passes * 2 * tokens * weights, moved, input.dtype, sizes, aligned)


@_recurrent("mkldnn_rnn_layer", "input from_input from_hidden")
@_recurrent("mkldnn_rnn_layer_backward", "input from_input from_hidden", passes=2)
def layer(input: Tensor, from_input: Tensor, from_hidden: Tensor, passes: int = 1) -> OpCost:
    return _through(input, from_input.numel() + from_hidden.numel(), from_hidden.shape[1], passes)


@_recurrent("_cudnn_rnn", "input _ _ _ _ _ mode hidden projected layers _ _ _ bidirectional")
@_recurrent(
    "_cudnn_rnn_backward", "input _ _ _ _ _ _ _ _ _ mode hidden projected layers _ _ _ bidirectional _ _ _ wanted"
)
@_recurrent("miopen_rnn", "input _ _ _ _ mode hidden layers _ _ _ bidirectional")
@_recurrent("miopen_rnn_backward", "input _ _ _ _ _ _ _ _ _ mode hidden layers _ _ _ bidirectional _ _ _ wanted")
def stack(
    input: Tensor, mode: int, hidden: int, layers: int, bidirectional: bool, projected: int = 0, wanted: Any = None
) -> OpCost:
    directions, state = 1 + bidirectional, projected or hidden
    inputs = input.shape[-1] + (layers - 1) * directions * state
    weights = directions * (_GATES[mode] * hidden * (inputs + layers * state) + layers * hidden * projected)
    return _through(input, weights, directions * state, 1 if wanted is None else 1 + wanted[3])


@_recurrent("LSTMCell.forward", "input hidden", wrappers=True, gates=4)
@_recurrent("GRUCell.forward", "input hidden", wrappers=True, gates=3)
@_recurrent("RNNCell.forward", "input hidden", wrappers=True, gates=1)
def cell(input: Tensor, hidden: Tensor, gates: int) -> OpCost:
    width = hidden.shape[-1]
    return _through(input, gates * width * (input.shape[-1] + width), width, 1)


@costs(Family.POINTWISE, "_thnn_fused_lstm_cell", "from_input from_hidden state", each=27, written=6)
@costs(Family.POINTWISE, "_thnn_fused_gru_cell", "from_input from_hidden state", each=20, written=6)
def gates(from_input: Tensor, from_hidden: Tensor, state: Tensor, each: int, written: int) -> OpCost:
    """Each element of the state takes its gates' sums and activations, which are kept for backward, and an update."""
    return OpCost(each * state.numel(), bytes_of(from_input, from_hidden, state) + written * state.dense_bytes)


@costs(Family.POINTWISE, "_thnn_fused_lstm_cell_backward_impl", "_ _ state _ saved", each=23, moved=9)
@costs(Family.POINTWISE, "_thnn_fused_gru_cell_backward", "state saved", each=15, moved=8)
def gates_backward(state: Tensor, saved: Tensor, each: int, moved: int) -> OpCost:
    return OpCost(each * state.numel(), saved.nbytes + moved * state.dense_bytes)
