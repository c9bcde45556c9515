"""Operators that are known to do no work of their own, so that their time does not count as unexplained."""

import re

from stepscope.costs.model import qualified

# These change or read only a tensor's description.
VIEWS = frozenset(
    qualified(
        """
        view view_as _unsafe_view _reshape_alias as_strided as_strided_ alias detach detach_ t t_ transpose transpose_
        permute movedim numpy_T mT expand expand_as broadcast_to broadcast_tensors squeeze squeeze_ unsqueeze unsqueeze_
        select slice narrow split split_with_sizes unsafe_split unsafe_split_with_sizes tensor_split chunk unsafe_chunk
        unbind unfold diagonal unflatten view_as_real view_as_complex real imag conj _conj lift_fresh set_ resize_
        resize_as_ empty empty_like empty_strided empty_permuted new_empty new_empty_strided result_type is_pinned
        is_floating_point is_same_size record_stream _has_compatible_shallow_copy_type _nnpack_available
        cudnn_is_acceptable _fused_sdp_choice _assert_tensor_metadata
        """
    )
)
# These leave whatever work there is to the operators that they call.
_COMPOSITES = frozenset(
    qualified(
        """
        to _to_copy type_as contiguous reshape reshape_as flatten resolve_conj resolve_neg item is_nonzero
        scalar_tensor zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full rand rand_like randn
        randn_like randint bernoulli stack concat hstack vstack repeat tile pad constant_pad_nd pin_memory _pin_memory
        einsum tensordot outer bilinear _trilinear _convolution_mode thnn_conv2d slow_conv3d _batch_norm_impl_index
        _scaled_dot_product_attention_math dropout dropout_ feature_dropout prelu log_sigmoid cross_entropy_loss
        nll_loss_nd nll_loss2d kl_div linalg_norm embedding_backward embedding_bag _embedding_bag_backward
        select_backward slice_backward gather_backward index_select_backward value_selecting_reduction_backward
        index_put index_put_ lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _weight_norm
        flatten_dense_tensors unflatten_dense_tensors __and__ __or__ __iand__ __ior__ divide multiply
        """
    )
)
# Autograd's own nodes end in a number. A custom function's does not, and may call an extension.
_PLUMBING = re.compile(
    r"autograd::engine::evaluate_function: .*|\w+Backward\d+|torch::autograd::(AccumulateGrad|Copy\w+|GraphRoot)"
    r"|detach_?|c10d::.*|record_param_comms|torch(::distributed::|\.distributed\.ddp\.)reducer::.*"
    r"|CheckpointFunction(Backward)?|PythonDispatchMode|PythonSubclass"
    r"|TorchDynamo Cache Lookup|Pregraph bytecode|AOTDispatcher Runtime Wrapper Prologue|inductor::_\w+"
    r"|.* \(dynamo_timed\)"
)


def only_delegates(name: str) -> bool:
    return name in _COMPOSITES or bool(_PLUMBING.fullmatch(name))
