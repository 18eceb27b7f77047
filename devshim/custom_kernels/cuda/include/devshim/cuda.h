// What nvcc gives each .cu file, and what CUDA's own headers declare.
#pragma once

#include <assert.h>
#include <float.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>

#include "atomics.h"
#include "half.h"
#include "intrinsics.h"
#include "kernel.h"
#include "runtime_api.h"
#include "vector_types.h"
#include "warp.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __managed__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__ __align__
#ifndef __clang__
#define __builtin_assume(condition) ((void)0)
#endif

#define __trap() ::devshim::fail("called __trap()")
