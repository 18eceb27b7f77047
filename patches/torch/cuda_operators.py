"""Operators that torch has only for CUDA. A test holds these lists to the dispatcher's."""

from __future__ import annotations

from types import ModuleType

from devshim.core.patcher import Patcher
from devshim.core.plugins import Patch, lazy
from devshim.core.rules import BLOCKS, CHANGES, Rule, emulated
from devshim.core.state import state

_SERVED = "_convert_weight_to_int4pack _weight_int4pack_mm"
_ATTENTION = "use torch.nn.functional.scaled_dot_product_attention"
_FUNCTIONAL = "use the function in torch.nn.functional"
# Each table is by what serves in the operator's place, on a device where it does not run.
_SERVED_ON_THE_CPU = {
    _ATTENTION: """
        _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
        _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
        _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
        _flash_attention_forward _flash_attention_forward_no_dropout_inplace _flash_attention_backward
        _efficient_attention_forward _efficient_attention_backward
    """,
    _FUNCTIONAL: """
        cudnn_convolution cudnn_convolution_transpose cudnn_convolution_relu cudnn_convolution_add_relu
        cudnn_batch_norm cudnn_batch_norm_backward
        cudnn_grid_sampler cudnn_grid_sampler_backward cudnn_affine_grid_generator cudnn_affine_grid_generator_backward
        _fused_dropout _masked_scale _use_cudnn_ctc_loss _scaled_grouped_mm _scaled_grouped_mm_v2
    """,
    "use torch.nn.LSTMCell or GRUCell": """
        _thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell _thnn_fused_gru_cell_backward
    """,
    "use torch.nn.SyncBatchNorm": """
        batch_norm_stats batch_norm_elemt batch_norm_gather_stats batch_norm_gather_stats_with_counts
        batch_norm_backward_reduce batch_norm_backward_elemt
    """,
}
NOT_SERVED = {
    _ATTENTION: """
        _cudnn_attention_forward _cudnn_attention_backward _fill_mem_eff_dropout_mask_ _triton_multi_head_attention
        _triton_scaled_dot_attention _flash_attention_forward.quantized _scaled_dot_product_flash_attention.quantized
    """,
    _FUNCTIONAL: """
        _cudnn_ctc_loss _fused_rms_norm_backward _mixed_dtypes_linear _use_miopen_ctc_loss miopen_ctc_loss
        _conv_depthwise2d conv_depthwise3d miopen_batch_norm miopen_batch_norm_backward miopen_convolution
        miopen_convolution_add_relu miopen_convolution_relu miopen_convolution_transpose miopen_depthwise_convolution
    """,
    "use torch.nn.LSTM, GRU or RNN": """
        _cudnn_rnn _cudnn_rnn_backward _cudnn_rnn_flatten_weight _cudnn_init_dropout_state miopen_rnn
        miopen_rnn_backward
    """,
    "keep the weights dense": """
        _cslt_compress _cslt_sparse_mm _cslt_sparse_mm_search _to_sparse_semi_structured _sparse_semi_structured_addmm
        _sparse_semi_structured_apply _sparse_semi_structured_apply_dense _sparse_semi_structured_linear
        _sparse_semi_structured_mm _sparse_semi_structured_tile
    """,
}


def _adapt(torch: ModuleType, patcher: Patcher) -> None:
    if state.backend.emulates_cuda:
        from devshim.runtime import placement

        placement.on_first_request.append(lambda: lazy(f"{__package__}.cuda_kernels", "install")(patcher))


def _spellings(*lists: str) -> str:
    return " ".join(f"torch.{name} torch.ops.aten.{name}" for names in lists for name in names.split())


_PLAIN = Rule(CHANGES, "runs as plain PyTorch")
PATCH = Patch(
    after_import={"torch": _adapt},
    rules=[
        *(
            Rule(BLOCKS, "torch has it only for CUDA", fix, names=_spellings(names), when=emulated)
            for table in (_SERVED_ON_THE_CPU, NOT_SERVED)
            for fix, names in table.items()
        ),
        _PLAIN._replace(names=_spellings(_SERVED), when=emulated),
        _PLAIN._replace(names=_spellings(*_SERVED_ON_THE_CPU.values()), when=lambda each: each.shares_host_memory),
    ],
)
