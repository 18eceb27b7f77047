// float32 to the nearest float16. A thread writes a word, which holds two. rounding.py defines THREADS.

RWByteAddressBuffer narrow : register(u0);
RWByteAddressBuffer wide : register(u1);

cbuffer Settings : register(b0) {
    uint count, groups;
};

[numthreads(THREADS, 1, 1)]
void main(uint3 thread : SV_DispatchThreadID) {
    [loop] for (uint first = thread.x * 2; first < count; first += groups * THREADS * 2) {
        uint2 halves = to_half(asfloat(uint2(wide.Load(first * 4), wide.Load(min(first + 1, count - 1) * 4))).xyxy).xy;
        // The other half of an odd last word may belong to another view.
        [branch] if (first + 1 == count) halves.y = narrow.Load(first * 2) >> 16;
        narrow.Store(first * 2, halves.x | halves.y << 16);
    }
}
