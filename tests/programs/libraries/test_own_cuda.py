"""Libraries that have CUDA code of their own."""

import numpy
import pytest
import torch


def test_faiss():
    faiss = pytest.importorskip("faiss")
    points, resources = torch.randn(300, 8).numpy(), faiss.StandardGpuResources()
    resources.setTempMemory(2**20)
    config = faiss.GpuIndexFlatConfig()
    config.useFloat16, config.device = False, 0
    host = faiss.IndexFlatL2(8)
    for index in (
        faiss.index_cpu_to_gpu(resources, 0, host, faiss.GpuClonerOptions()),
        faiss.index_cpu_to_all_gpus(host),
        faiss.GpuIndexFlatL2(resources, 8, config),
        faiss.GpuIndexFlat(resources, host),
        faiss.GpuIndexIVFFlat(resources, 8, 4, faiss.METRIC_L2),
        faiss.GpuIndexIVFFlat(resources, faiss.IndexFlatL2(8), 8, 4, faiss.METRIC_L2),
    ):
        index.train(points)
        index.add(points)
        assert faiss.index_gpu_to_cpu(index).search(points[:3], 1)[1].ravel().tolist() == [0, 1, 2]
    assert host.ntotal == 0 and faiss.get_num_gpus() == 1
    products = faiss.GpuIndexFlatIP(resources, 8)
    products.add(points)
    assert products.search(points[:1], 1)[1].item() == (points @ points[0]).argmax()
    means = [faiss.Kmeans(8, 2, gpu=gpu, seed=1) for gpu in (True, False)]
    assert means[0].train(points) == pytest.approx(means[1].train(points))


def test_ctranslate2(tmp_path):
    ctranslate2 = pytest.importorskip("ctranslate2")
    spec = ctranslate2.specs.TransformerDecoderModelSpec.from_config(1, 2)
    layer = spec.decoder.layer[0]
    spec.decoder.embeddings.weight, spec.decoder.projection.weight = torch.randn(2, 4, 8).numpy()
    for norm in (spec.decoder.layer_norm, layer.self_attention.layer_norm, layer.ffn.layer_norm):
        norm.gamma, norm.beta = numpy.ones(8, "float32"), numpy.zeros(8, "float32")
    for linear in (*layer.self_attention.linear, layer.ffn.linear_0, layer.ffn.linear_1):
        linear.weight = torch.randn(24 if linear is layer.self_attention.linear[0] else 8, 8).numpy()
    spec.register_vocabulary(["<unk>", "<s>", "</s>", "word"])
    spec.validate()
    spec.optimize()
    spec.save(str(tmp_path))
    assert ctranslate2.get_cuda_device_count() == 1 and "float16" in ctranslate2.get_supported_compute_types("cuda")
    on_cuda = ctranslate2.Generator(str(tmp_path), "cuda", device_index=[0, 1], compute_type="float16")
    scores = [
        model.score_batch([["<s>", "word", "word"]])[0].log_probs
        for model in (on_cuda, ctranslate2.Generator(str(tmp_path)))
    ]
    assert scores[0] == pytest.approx(scores[1])


def test_jpeg_decoding():
    io = pytest.importorskip("torchvision.io")
    data = io.encode_jpeg(torch.randint(256, (3, 16, 16), dtype=torch.uint8))
    image = io.decode_jpeg(data, device="cuda")
    assert image.is_cuda and torch.equal(image.cpu(), io.decode_jpeg(data))
    if torch.__version__ >= "2.5":  # Earlier torchvision takes no list.
        assert io.decode_jpeg([data], device=torch.device("cuda", 0))[0].is_cuda


@pytest.mark.parametrize("repository", ["kernels-community/flash-attn2", "someone/flash-attention-3"])
def test_flash_attention_from_the_hub(repository):
    kernels = pytest.importorskip("kernels")
    kernel, x = kernels.get_kernel(repository), torch.randn(1, 4, 2, 8).cuda()
    expected = torch.nn.functional.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, is_causal=True)
    for module in (kernel, kernel.flash_attn_interface):
        torch.testing.assert_close(module.flash_attn_func(x, x, x, causal=True), expected.transpose(1, 2))
    assert kernels.has_kernel(repository)
