"""Writes random kernels, each with a twin that spells out what a GPU does where C++ leaves the result open."""

import itertools
import random

HEADER = """
#include <cuda_fp16.h>
typedef long long i64;
typedef unsigned long long u64;
template <class T> __device__ T left(T x, unsigned by) { return by < 8 * sizeof(T) ? T(u64(x) << by) : 0; }
template <class T> __device__ T right(T x, unsigned by) { return by < 8 * sizeof(T) ? x >> by : x < 0 ? -1 : 0; }
template <class T, class Float> __device__ T saturate(Float x) {
  using Wide = std::conditional_t<sizeof(T) >= 4, T, std::conditional_t<(T(-1) < 0), int, unsigned>>;
  using Limits = std::numeric_limits<Wide>;
  if (x != x) return sizeof(Wide) + sizeof(x) == 8 ? 0 : u64(1) << (8 * sizeof(Wide) - 1);
  return x <= double(Limits::min()) ? Limits::min() : x >= double(Limits::max()) ? Limits::max() : Wide(x);
}
__device__ u64 bits(double x) { return x != x ? 1 : __double_as_longlong(x); }
struct Mixed { short a; unsigned char b, c; float d; i64 e; };
"""
PLAIN = """
#define LEFT(x, by) ((x) << (by))
#define RIGHT(x, by) ((x) >> (by))
#define TO(T, x) ((T)(x))
#define TWIN
"""
# A call that vectors do not know keeps the twin on fibers.
SPELT_OUT = """
#define LEFT(x, by) left(x, by)
#define RIGHT(x, by) right(x, by)
#define TO(T, x) saturate<T>(x)
#define TWIN if (n < 0) abort();
"""
INTEGERS = {"i": "int", "j": "int", "u": "unsigned", "l": "i64", "q": "u64", "h": "short", "b": "unsigned char"}
FLOATS = {"f": "float", "g": "float", "d": "double"}
OUTPUTS = len(INTEGERS) + len(FLOATS) + 1
INPUTS = 8192
SHAPES = [(32,), (100,), (256,), (7,), (16, 4), (8, 3, 2), (5, 9), (64, 2)]


def source(seed):
    """It defines `plain_SEED` and `twin_SEED`."""
    body = _Writer(seed).kernel()
    forget = "#undef LEFT\n#undef RIGHT\n#undef TO\n#undef TWIN\n"
    parameters = "const int* ints, const float* floats, u64* out, int n"
    return "".join(
        f'{macros}extern "C" __global__ void {name}_{seed}({parameters}) {{\n{body}\n}}\n{forget}'
        for name, macros in (("plain", PLAIN), ("twin", SPELT_OUT))
    )


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.counters = []
        # One float that is converted to a signed and to an unsigned type would keep the kernel on fibers.
        self.offsets = itertools.count()

    def pick(self, *choices):
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def kernel(self):
        save = "".join(f"out[{at}] = {name}; " for at, name in enumerate(INTEGERS, 1))
        save += "".join(f"out[{at}] = bits({name}); " for at, name in enumerate(FLOATS, 1 + len(INTEGERS)))
        return f"""TWIN
          __shared__ int staged[256];
          const int size = blockDim.x * blockDim.y * blockDim.z;
          const int rank = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
          out += (blockIdx.x * size + rank) * {OUTPUTS};
          int i = rank, j = n, words[6] = {{1, 2}};
          unsigned u = threadIdx.x - 3;
          i64 l = blockIdx.x; u64 q = ints[rank]; short h = rank * 999; unsigned char b = n, bytes[7] = {{3}};
          float f = floats[rank], g = n; double d = floats[n];
          Mixed mixed[2] = {{}};
          {self.statements(7, 3, together=True, can_leave=False)}
          {save}"""

    def statements(self, count, depth, **place):
        return "\n".join(self.statement(depth, **place) for _ in range(self.random.randint(1 + count // 2, count)))

    def statement(self, depth, together, can_leave):
        """`together`: all threads get here, so they may share. `can_leave`: it is in a loop where none do."""
        choices = [self.assignment] * 3
        if depth:
            choices += [lambda: self.branch(depth - 1, can_leave), lambda: self.loop(depth - 1, together)]
        if together:
            choices.append(self.exchange)
        if can_leave:
            choices.append(lambda: f"if ({self.condition()}) {self.pick('break', 'continue')};")
        return self.pick(*choices)

    def branch(self, depth, can_leave):
        first, second = (self.statements(2, depth, together=False, can_leave=can_leave) for _ in range(2))
        return f"if ({self.condition()}) {{ {first} }}" + self.pick("", f" else {{ {second} }}")

    def loop(self, depth, together):
        name = f"k{len(self.counters)}"
        together = together and self.pick(True, False)
        ranges = [("0", "n % 4", "1"), ("0", "3", "1")]
        if not together:
            ranges += [("rank", "2 * size + n", "size"), ("0", f"({self.integer(1)} & 3)", "1")]
        start, end, step = self.pick(*ranges)
        self.counters.append(name)
        body = self.statements(3, depth, together=together, can_leave=not together)
        self.counters.pop()
        kind = self.pick("int", "unsigned", "i64")
        return (
            f"{{ const int end = {end}; for ({kind} {name} = {start}; {name} < end; {name} += {step}) {{ {body} }} }}"
        )

    def exchange(self):
        name = self.pick("i", "u", "l", "f", "d")
        return self.pick(
            f"{name} = __shfl_{self.pick('xor', 'up', 'down')}_sync(~0u, {name}, {self.pick(1, 5, 16)});",
            f"u = __ballot_sync(~0u, {self.condition()});",
            f"j = __syncthreads_count({self.condition()});",
            f"staged[rank] = {self.integer()}; __syncthreads(); i = staged[u % size]; __syncthreads();",
        )

    def assignment(self):
        return self.pick(
            lambda: f"{self.pick(*INTEGERS)} {self.pick('=', '+=', '^=')} {self.integer()};",
            lambda: f"{self.pick(*INTEGERS)} {self.pick('=', '+=')} {self.integer()};",
            lambda: f"{self.pick(*FLOATS)} {self.pick('=', '+=')} {self.float()};",
            lambda: f"{self.element()} = {self.integer()};",
            lambda: f"out[0] = out[0] * 3 + {self.integer()};",
            lambda: f"mixed[{self.integer(0)} & 1] = Mixed{{h, b, 7, f, l}};",
        )

    def element(self):
        index = f"unsigned({self.integer(0)})"
        return self.pick(f"words[{index} % 6]", f"bytes[{index} % 7]", f"mixed[{index} & 1].{self.pick(*'abce')}")

    def condition(self):
        def comparison():
            value = self.pick(lambda: self.integer, lambda: self.integer, lambda: self.float)
            return f"{value(1)} {self.pick('<', '<=', '==', '!=', '>', '>=')} {value(1)}"

        return self.pick(comparison, lambda: f"{comparison()} {self.pick('&&', '||')} {comparison()}", "rank % 3")

    def index(self):
        even = self.pick("rank", "2 * rank + n", "threadIdx.x", "threadIdx.y + 1", "size - rank", "n", *self.counters)
        return self.pick(even, even, lambda: f"{self.integer(0)} & {INPUTS - 1}")

    def integer(self, depth=2):
        if not depth:
            return self.pick(
                *INTEGERS, "rank", "n", "threadIdx.x", "blockIdx.x", "5", "-7", "0x7ffffff0", *self.counters
            )

        def inner():
            return self.integer(self.random.randrange(depth))

        def wide():
            return f"{self.pick('int', 'unsigned', 'i64', 'u64')}({inner()})"

        def unique_float():
            return f"floats[({self.index()}) + {next(self.offsets)}]"

        types = "int", "unsigned", "i64", "u64", "short", "unsigned char"
        return self.pick(
            lambda: f"({inner()} {self.pick(*'+-*&|^')} {inner()})",
            lambda: f"({inner()} {self.pick(*'+-*')} {inner()})",
            lambda: f"({inner()} {self.pick(*'/%')} {self.pick('3', '10', '-6', '8', 'n', '(b + 1)', '(h | 2)')})",
            lambda: f"{self.pick('LEFT', 'RIGHT')}({wide()}, {self.pick('3', '(b & 127)', 'n', 'rank')})",
            lambda: f"TO({self.pick(*types)}, {unique_float()}{self.pick('', ' * 3', ' + f', ' * d')})",
            lambda: f"({self.pick(*types)}){inner()}",
            lambda: f"({self.condition() if depth > 1 else 'i < j'} ? {inner()} : {inner()})",
            lambda: f"{self.pick('min', 'max', '__umulhi', '__mulhi')}(int({inner()}), int({inner()}))",
            lambda: f"{self.pick('__popc', '__clz', '__ffs', '__popcll', '__clzll', '~', '!')}({inner()})",
            lambda: (
                f"(({self.pick('int', 'short', 'unsigned char', 'i64')}*)ints)[({self.index()}) / {self.pick(1, 1, 2)}]"
            ),
            self.element,
        )

    def float(self, depth=2):
        if not depth:
            return self.pick(*FLOATS, "1.5f", "0.f", "-0.25", "1e9f")

        def inner():
            return self.float(self.random.randrange(depth))

        return self.pick(
            lambda: f"({inner()} {self.pick(*'+-*/')} {inner()})",
            lambda: f"{self.pick('float', 'double')}({self.integer(depth - 1)})",
            lambda: f"{self.pick('-', 'fabs', 'floor', 'rint', 'sqrt', 'float')}({inner()})",
            lambda: f"{self.pick('expf', 'exp2f', 'sinhf', 'float(__float2half')}(f)".replace("half(f)", "half(f))"),
            lambda: f"{self.pick('fmaxf', 'fminf')}({inner()}, {inner()})",
            lambda: f"floats[{self.index()}]",
        )
