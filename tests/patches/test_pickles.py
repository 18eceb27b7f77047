"""Checkpoints that hold portable classes. data/ has two that release 0.1.0 saved."""

import pickletools

from conftest import ROOT

DATA = ROOT / "tests/patches/data"
OLD = f"""
    import torch
    saved = torch.load({str(DATA / "saved_by_0.1.0.pt")!r}, weights_only=False)
    model, optimizer = saved["model"], saved["optimizer"]
    x = torch.tensor([[1.0, 3.0]])
    torch.testing.assert_close(model(x), saved["output"])
    model(x).sum().backward()
    optimizer.step()
    assert optimizer.param_groups[0]["step"] == 2 and saved["attend"].__name__ == "flash_attn_func"
"""
NEW = """
    import copy, pickle, sys, torch
    from apex.normalization import FusedLayerNorm
    model = torch.nn.Sequential(FusedLayerNorm(2, eps=0.5))
    model.make_norm = FusedLayerNorm
    torch.save(model, "model.pt")
    open("layer.pkl", "wb").write(pickle.dumps(model[0]))
    assert type(copy.deepcopy(model)[0]) is type(copy.copy(model[0])) is FusedLayerNorm and "apex" not in sys.modules
"""
LOAD = """
    import pickle, torch
    model, layer = torch.load("model.pt", weights_only=False), pickle.load(open("layer.pkl", "rb"))
    assert type(model[0]) is type(layer) is model.make_norm and model[0].eps == layer.eps == 0.5
    print(type(layer).__module__)
"""


def test_an_old_model_loads_with_devshim_and_without(project):
    project.script(OLD)
    project.python("main.py")


def test_an_old_generator_state_gives_the_same_draws(project):
    draws = """
    torch.cuda.set_rng_state(saved["rng"])
    assert torch.equal(torch.rand(2, device="cuda").cpu(), saved["draws"].cpu())
    """
    project.script(OLD + draws)


def test_a_new_model_names_the_real_class(project):
    project.script(NEW)
    words = {value for _, value, _ in pickletools.genops((project.folder / "layer.pkl").read_bytes())}
    assert not any("devshim" in word for word in words if isinstance(word, str))
    assert b"devshim" not in (project.folder / "model.pt").read_bytes()
    assert project.script(LOAD).stdout == "devshim.patches.apex.norms\n"
    real = "import torch\nclass FusedLayerNorm(torch.nn.Module): ..."
    project.write("nvidia/apex/normalization/fused_layer_norm.py", real)
    assert project.python("main.py", env={"PYTHONPATH": "nvidia"}).stdout == "apex.normalization.fused_layer_norm\n"


def test_a_class_that_is_declared_safe_loads_under_each_of_its_names(project):
    project.script(f"""
        import torch
        from apex.normalization import FusedLayerNorm
        torch.serialization.add_safe_globals([FusedLayerNorm, set])
        torch.save(FusedLayerNorm(2), "new.pt")
        for path in ("new.pt", {str(DATA / "layer_saved_by_0.1.0.pt")!r}):
            assert type(torch.load(path, weights_only=True)) is FusedLayerNorm
    """)


def test_saving_says_nothing_of_a_package_that_the_program_never_imported(project):
    result = project.script("""
        import torch
        from devshim.patches.flash_attn import PACKAGE_3
        PACKAGE_3.module("flash_attn_3")  # As `kernels.get_kernel` does.
        torch.save(torch.ones(1), "saved.pt")
    """)
    assert "portable version" not in result.stderr
