"""Puts torch's reasons for graph breaks, failed guards and skipped CUDA graphs into plain words, each with its fix."""

import re
from collections.abc import Sequence
from typing import NamedTuple


class Explanation(NamedTuple):
    kind: str
    pattern: str  # It is looked for in torch's text, and the first that is found counts.
    reason: str
    fix: str


_MOVE_OUT = "Move it out of the compiled function"
BREAKS = (
    Explanation(
        "optimizer",
        r"\| [\w.]*\.(step|zero_grad)$",
        "torch always ends the graph around an optimizer's step, which it compiles apart.",
        "None is needed. Calling zero_grad outside the compiled function saves one region.",
    ),
    Explanation(
        "branch",
        r"Data-dependent (branching|assertion|jump)|generic_jump|guard on data-dependent",
        "Python branches on a tensor's value.",
        "Compute both sides and choose with torch.where, or use torch.cond. Move a mere check out of the compiled "
        "function.",
    ),
    Explanation(
        "item",
        r"Tensor\.(item|tolist|numpy)\(|Data dependent operator|_local_scalar_dense|\| (int|float|bool)$",
        "A tensor's value is read into Python.",
        "Keep it a tensor, and read it after the compiled call. If a size depends on it, set "
        "torch._dynamo.config.capture_scalar_outputs = True.",
    ),
    Explanation(
        "shape",
        r"Dynamic shape operator|[Dd]ynamic slicing|data-dependent",
        "The result's shape depends on a tensor's values, as with a boolean mask, nonzero or unique.",
        "Keep the shape, and mask with torch.where or a product. Or set "
        "torch._dynamo.config.capture_dynamic_output_shape_ops = True.",
    ),
    Explanation(
        "print",
        r"Logger|logging|\| (print|warn|tqdm.*)$|warnings\.warn",
        "It prints or logs.",
        f"{_MOVE_OUT}, or put it under `if not torch.compiler.is_compiling()`.",
    ),
    Explanation(
        "disabled",
        r"compiler\.disable|dynamo\.disable",
        "It calls a function that is marked with torch.compiler.disable.",
        "Call that function before or after the compiled one, or make it an operator with torch.library.custom_op.",
    ),
    Explanation("explicit", r"graph_break\(\)", "It calls torch._dynamo.graph_break().", "Remove the call."),
    Explanation(
        "autograd",
        r"backward\(\)|requires_grad_|autograd\.grad|retain_grad|\| grad$",
        "It runs or steers autograd.",
        "Compile the model and the loss, and call backward outside.",
    ),
    Explanation(
        "recurrent",
        r"RNN, GRU",
        "Dynamo does not trace nn.RNN, nn.GRU or nn.LSTM.",
        "Compile the modules before and after it, and leave this one eager.",
    ),
    Explanation("deepcopy", r"deepcopy", "It calls copy.deepcopy.", "Copy a tensor with .clone()."),
    Explanation(
        "call",
        r"marked as skipped|skipped function|builtin|Unsupported (function|method) call|C extension|\| .",
        "Dynamo cannot trace {callee}.",
        f"{_MOVE_OUT}, write it with torch's operators, or make it an operator with torch.library.custom_op.",
    ),
    Explanation("other", "", "Dynamo cannot trace this line.", f"{_MOVE_OUT}, or write it with tensors."),
)

_A_FEW_ARE_FINE = "This ends once each case has been compiled."
# Only the break before it shows that this is the kind.
SIZE_FROM_VALUES = Explanation(
    "data_size",
    "",
    "A tensor that a graph break made has another size each time, so the code after the break is compiled again.",
    "Keep the shape, and mask with torch.where or a product.",
)
GUARDS = (
    Explanation(
        "learning_rate",
        r"\['lr'\]",
        "A scheduler changes the learning rate, and the optimizer is compiled for its value.",
        "Give the optimizer lr=torch.tensor(...).",
    ),
    Explanation(
        "layer",
        r"layer_idx|layers\[\d+\]|(key|value)_cache",
        "Each layer has another index or another entry of a cache, so each is compiled apart.",
        "In training, pass use_cache=False. Otherwise compile the whole model, with a static cache.",
    ),
    Explanation(
        "read_value",
        r"___stack\d.* ==",
        "A number that was read from a tensor changes, and the code after the break is compiled for its value.",
        "Keep it a tensor, without .item() or .tolist().",
    ),
    Explanation(
        "size",
        r"size mismatch|\.size\(\)|\.shape|\.stride\(\)",
        "An input's size changes.",
        "Pad inputs to a few sizes, or mark the dimension with torch._dynamo.mark_dynamic. If you pass "
        "dynamic=False, remove it.",
    ),
    Explanation(
        "dimensions",
        r"rank mismatch",
        "An input's number of dimensions changes.",
        "Reshape it to one number of dimensions before the call.",
    ),
    Explanation("dtype", r"dtype mismatch", "An input's dtype changes.", "Convert it to one dtype before the call."),
    Explanation(
        "strides", r"stride mismatch", "An input's memory layout changes.", "Call .contiguous() on it before the call."
    ),
    Explanation(
        "device",
        r"dispatch key|device.* mismatch",
        "An input's device changes, or whether it was made in inference mode.",
        "Make every input on the same device, and in the same mode.",
    ),
    Explanation(
        "requires_grad",
        r"requires_grad mismatch",
        "An input sometimes requires a gradient, and sometimes does not.",
        f"{_A_FEW_ARE_FINE} Otherwise make all calls alike.",
    ),
    Explanation(
        "mode",
        r"GLOBAL_STATE|\.training\b|autocast|torch_function_mode|DETERMINISTIC",
        "A mode changes, such as training, gradients or autocast.",
        f"{_A_FEW_ARE_FINE} Otherwise always call it in the same mode.",
    ),
    Explanation(
        "length",
        r"^len\(|^not |___(dict|set)_contains|dict\.keys|KeyError|IndexError|_hooks",
        "A list or a dictionary changes its length or its keys.",
        "Give it a fixed length, or stack its items into one tensor. Append results outside the compiled function.",
    ),
    Explanation(
        "number",
        r"[=<>]=? (-?\d|<number>)|^(-?\d+|<number>) <",
        "A Python number changes, and the code is compiled for its value.",
        "Keep it in a tensor, such as a buffer, and update that in place, or change it rarely. Padding and "
        "dynamic=True do not help a module's attribute.",
    ),
    Explanation(
        "value",
        r" == ",
        "A string, a flag or another constant changes.",
        "Pass it only if the computation depends on it, and then keep to a few values.",
    ),
    Explanation(
        "type",
        r"check_type_id|expected type|is (not )?None",
        "An argument or an attribute changes its class, or is sometimes None.",
        "Always pass the same kind of thing, such as a mask of ones in place of None.",
    ),
    Explanation(
        "object",
        r"check_obj_id|BACKEND_MATCH|__code__|invalidated",
        "It is given another function, module or object.",
        "Make that object once, outside the loop, and call torch.compile once.",
    ),
    Explanation("other", "", "Something that the code was compiled for changes.", "Keep that the same between calls."),
)

CUDA_GRAPHS = (
    Explanation(
        "cpu",
        r"cpu device|multiple devices|DeviceCopy|non[- ]gpu",
        "The graph has work that is not on the one GPU.",
        "Move its inputs and constants to the GPU before the call.",
    ),
    Explanation(
        "mutation",
        r"mutat",
        "The graph changes one of its inputs in place.",
        "Return a new tensor, or make the input a buffer, or mark it with torch._dynamo.mark_static_address.",
    ),
    Explanation(
        "sizes",
        r"new sizes|dynamic shape|sym(int|bolic)",
        "Its inputs' sizes change, and each set of sizes needs a graph of its own.",
        "Pad inputs to a few sizes.",
    ),
    Explanation(
        "address",
        r"static input",
        "A parameter or a buffer was replaced by another tensor.",
        "Update it in place, with copy_.",
    ),
    Explanation(
        "order",
        r"managed tensor|dead indices|order of calls|re-recording",
        "The compiled functions ran in another order, or an earlier result was still in use.",
        "Clone the results that you keep, and call torch.compiler.cudagraph_mark_step_begin() before each step.",
    ),
    Explanation(
        "operator",
        r"incompatible op|unsafe",
        "The graph has an operator that cannot be captured.",
        f"{_MOVE_OUT}.",
    ),
    Explanation("other", "", "torch gave a reason of its own.", "TORCH_LOGS=cudagraphs says more."),
)


def explain(known: Sequence[Explanation], text: str | None) -> Explanation:
    return next(each for each in known if re.search(each.pattern, text or ""))
