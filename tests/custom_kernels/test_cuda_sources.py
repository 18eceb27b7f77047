"""CUDA C++ in, C++ out, and what is read from a `setup.py`. Nothing is compiled."""

import pytest

from devshim.custom_kernels.cuda import mirror, toolchain
from devshim.custom_kernels.cuda.setup_script import SetupScript
from devshim.custom_kernels.cuda.translate import Translator

START = "{ struct devshim_tag {}; ::devshim::launch<devshim_tag>(__func__, {}, [=]() mutable -> void {"


def translated(text):
    return Translator({"a.cu": text}, []).translate("a.cu")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("k<<<g, b>>>(x);", "(::devshim::Configure(g, b), k(x));"),
        ("k << <g, b >> > (x);", "(::devshim::Configure(g, b ), k  (x));"),
        (
            "if (a) ops::k<T, (N > 1)><<<g, b>>>(f(x));",
            "if (a) (::devshim::Configure(g, b), ops::k<T, (N > 1)>(f(x)));",
        ),
        ("else (*k)<<<n >> 1, b>>>();", "else (::devshim::Configure(n >> 1, b), (*k)());"),
        ("__global__ void k() { if (a) { return; } }", f"__global__ void k() {START} if (a) {{ return; }} }}); }}"),
        ("#define K __global__\nK void k() {}", f"#define K __global__\nK void k() {START}}}); }}"),
        ("__constant__ float a[2], b = 1;", "__constant__ float a[2], b = 1; DEVSHIM_VARIABLE(a) DEVSHIM_VARIABLE(b)"),
        ("#include <ATen/cuda/CUDAContext.h>", "#include <devshim/torch.h>"),
        ("CHECK(x.type().is_cuda()); y.to(at::kCUDA);", "CHECK(x.is_cpu()); y.to(at::kCPU);"),
        ('asm("mov.u32 %0, 1;"\n: "=r"(a));', '::devshim::unsupported("inline PTX")\n;'),
    ],
)
def test_translation(source, expected):
    assert translated(source) == expected


@pytest.mark.parametrize(
    "source",
    [
        '// k<<<1, 1>>>(x);\n/* __global__ void k() { */ puts("k<<<1, 1>>>(x.is_cuda())");',
        "__global__ void declared(float* x);",
        "template <class T> ostream& operator<<<T>(ostream& out, const A<B<C<T>>>& a);",
        'asm volatile("" ::: "memory");',
        "__device__ float twice(float x) { return 2 * x; }",
    ],
)
def test_what_is_left_alone(source):
    assert translated(source) == source


def test_branches_of_an_if_may_each_open_the_kernel():
    source = "#if A\n__global__ void k(int) {\n#else\n__global__ void k(long) {\n#endif\n}\nint after() { return 1; }"
    lines = translated(source).splitlines()
    assert lines[1].endswith(START) and lines[3].endswith(START) and lines[5:] == ["}); }", "int after() { return 1; }"]


@pytest.mark.parametrize("saved", [b"// caf\xe9\r\nint a;\r\n", b"\xef\xbb\xbf// caf\xe9\rint a;\r"])
def test_sources_as_people_save_them(tmp_path, saved):
    (path := tmp_path / "a.cu").write_bytes(saved)
    assert mirror.read_all([str(path)], []) == {str(path): "// caf\xe9\nint a;\n"}


def test_only_options_that_change_the_meaning_are_kept():
    given = ["-O3 -D A=1 --use_fast_math", "-U__CUDA_NO_HALF_OPERATORS__", "-I/my files", "-Xptxas", "-O3"]
    expected = [("-D", "A=1"), ("-U", "__CUDA_NO_HALF_OPERATORS__"), ("-I", "/my files")]
    assert list(toolchain.split_options(given)) == expected
    assert toolchain.link_options(["-lcublas -lm", "-lcudart"]) == ["-lm"]


@pytest.mark.parametrize(
    ("source", "has_only_cuda_code"),
    [
        ("setup(ext_modules=[CUDAExtension('a', [])])", True),
        ("kind = CppExtension\nif cuda:\n    kind = CUDAExtension", False),
        ("kind = CppExtension\nif cuda:\n    kind = CUDAExtension\nelse:\n    raise NotImplementedError", True),
        ("from torch.utils.cpp_extension import CUDAExtension\nsetup()", False),
    ],
)
def test_a_setup_script_with_real_code_for_the_cpu_is_left_to_build_it(tmp_path, source, has_only_cuda_code):
    (tmp_path / "setup.py").write_text(source)
    assert SetupScript(tmp_path).has_only_cuda_code() == has_only_cuda_code
