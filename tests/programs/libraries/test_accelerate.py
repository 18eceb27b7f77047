"""accelerate, and the libraries that choose their device as it does."""

import accelerate
import pytest
import torch
from torch import nn
from torch.testing import assert_close


@pytest.mark.parametrize("precision", ["no", "fp16", "bf16"])
def test_a_training_loop(on_device, precision, tmp_path):
    accelerator = accelerate.Accelerator(mixed_precision=precision, gradient_accumulation_steps=2)
    assert accelerator.device.type == "cuda"
    accelerate.utils.set_seed(0)
    x = torch.randn(32, 4)
    rows = torch.utils.data.DataLoader(list(zip(x, x.sum(1, True), strict=True)), 4, shuffle=True, pin_memory=True)
    model = nn.Linear(4, 1)
    model, optimizer, rows = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.2), rows)
    for _ in range(8):
        for x, y in rows:
            with accelerator.accumulate(model):
                accelerator.backward(loss := nn.functional.mse_loss(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 5)
                optimizer.step()
                optimizer.zero_grad()
    assert on_device(model, x, accelerator.gather(loss)) and loss.item() < 0.01
    accelerator.save_state(tmp_path)
    nn.init.zeros_(model.weight)
    accelerator.load_state(tmp_path)
    assert_close(model.weight.detach().cpu(), torch.ones(1, 4), rtol=0, atol=0.1)
    accelerator.free_memory()


def test_a_checkpoint_is_dispatched(on_device, tmp_path):
    def network():
        return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))

    model, x = network(), torch.randn(3, 4)
    expected = model(x)
    accelerate.Accelerator().save_model(model, tmp_path)
    with accelerate.init_empty_weights():
        empty = network()
    loaded = accelerate.load_checkpoint_and_dispatch(empty, str(tmp_path), device_map="auto")
    assert on_device(loaded)
    assert_close(loaded(x.cuda()).cpu(), expected)
    assert_close(accelerate.cpu_offload(model, torch.device("cuda"))(x).cpu(), expected)


def test_a_parameter_that_is_in_place_is_kept():
    layer = nn.Linear(2, 2).cuda()
    weight = layer.weight
    accelerate.utils.set_module_tensor_to_device(layer, "weight", 0)
    assert layer.weight is weight


@pytest.mark.parametrize("where", [{}, {"device": "cuda"}, {"device": "cuda:1"}], ids=str)
def test_sentence_transformers(on_device, where):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", **where)
    vectors = model.encode(["A cat sits.", "A kitten is sitting.", "Stocks fell."], convert_to_tensor=True)
    similarity = library.util.cos_sim(vectors, vectors).cpu()
    assert on_device(model) and vectors.is_cuda
    assert similarity[0, 1] > 0.6 and similarity[0, 2] < 0.2


def test_timm(on_device):
    pytest.importorskip("timm")
    import timm.data
    import timm.optim
    import timm.utils

    model, x = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.randn(1, 3, 64, 64)
    expected = model(x)
    model = model.cuda().to(memory_format=torch.channels_last)
    assert_close(model(x.cuda()).cpu(), expected, rtol=1e-3, atol=1e-3)

    images = [(torch.randint(255, (3, 32, 32), dtype=torch.uint8).numpy(), 1) for _ in range(4)]
    rows = torch.utils.data.DataLoader(images, 4, collate_fn=timm.data.loader.fast_collate)
    optimizer, scaler = timm.optim.create_optimizer_v2(model, "adamw", 1e-3), timm.utils.NativeScaler()
    # In real float16 the first scales overflow, and their steps are skipped.
    scaler.load_state_dict(scaler.state_dict() | {"scale": 64.0})
    average, losses = timm.utils.ModelEmaV2(model), []
    for _ in range(3):
        for x, y in timm.data.loader.PrefetchLoader(rows):
            with torch.autocast("cuda"):
                losses.append(nn.functional.cross_entropy(model(x), y))
            optimizer.zero_grad()
            scaler(losses[-1], optimizer)
            average.update(model)
    assert on_device(x, model, average) and losses[-1] < losses[0]
