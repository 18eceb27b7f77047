"""Each private name of torch that devshim uses. If one moves, this says which before a user finds out."""

import pkgutil

import pytest
import torch

NAMES = """
    torch._C:DispatchKey.BackendSelect torch._C:_dispatch_keyset_full_after torch._C:_jit_pass_inline
    torch._C:_set_sdp_use_math torch.cuda:_lazy_init torch.library:Library._destroy
    torch._C:_set_cudnn_benchmark torch.cuda:_get_device_index torch.nn.parallel.distributed:_get_device_index
    torch._C:_is_cow_tensor torch:_lazy_clone torch._C:_are_functorch_transforms_active torch._guards:tracing
    torch._dynamo:lookup_backend torch._dynamo.exc:RestartAnalysis torch._subclasses.fake_tensor:FakeTensorMode
    torch._inductor:list_mode_options torch._inductor.config:cpp.cxx torch._inductor.config:fallback_random
    torch._inductor.compile_fx:compile_fx torch._inductor.compile_fx:compile_fx_inner torch.utils._triton:has_triton
    torch._dynamo.eval_frame:skip_code torch._dynamo.output_graph:OutputGraph.create_proxy
    torch.jit._builtins:_find_builtin torch.jit._builtins:_register_builtin torch.jit.frontend:parse_def
    torch.nn:SyncBatchNorm._check_input_dim torch.nn.parallel:DistributedDataParallel._passing_sync_batchnorm_handle
    torch:ops.aten._local_scalar_dense.default._schema torch.optim.optimizer:_get_capturable_supported_devices
    torch.serialization:_package_registry torch.utils._device:DeviceContext torch.utils._device:_device_constructors
    torch.utils._python_dispatch:TorchDispatchMode torch.utils._pytree:tree_leaves torch.utils._pytree:tree_map_only
    torch._C:DispatchKey.CompositeExplicitAutograd torch._C:_dispatch_key_for_device torch:Tensor._version
    torch:ops.aten.mm.default._op_dk torch._C:_len_torch_dispatch_stack torch._C:_are_functorch_transforms_active
    torch._C:_get_tracing_state torch._C:_nn._parse_to torch._C:_dynamo.guards.TensorGuards.check
    torch._C:_dispatch_tls_is_dispatch_key_included torch._C:DispatchKey.PreDispatch
    torch._C:_set_sdp_use_flash torch:ops.aten._scaled_dot_product_attention_math
    torch.utils._python_dispatch:_disable_current_modes
    torch.autograd:Variable._execution_engine.queue_callback torch.nn.modules.batchnorm:_BatchNorm
    torch._C:_dispatch_get_all_op_names torch._C:_dispatch_has_kernel_for_dispatch_key torch._C:DisableTorchFunction
    torch._C:_should_allow_numbers_as_tensors torch._C:_current_graph_task_id torch:ops.aten.mm.default._get_dispatch
    torch._C:DispatchKey.PythonDispatcher torch._C:DispatchKeySet.highestPriorityTypeId
    torch:ops.aten.mm.default._dispatch_cache
""".split()


@pytest.mark.parametrize("name", NAMES)
def test_it_is_still_there(name):
    assert pkgutil.resolve_name(name) is not None


def test_a_module_keeps_its_tensors_in_two_tables():
    layer = torch.nn.BatchNorm1d(1)
    assert layer._parameters["weight"] is layer.weight
    assert layer._buffers["running_mean"] is layer.running_mean
