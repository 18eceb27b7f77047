// What generated code includes, once it has defined kSizeX, kSizeY, kSizeZ and kLocalBytes.
// These headers call GCC's builtins, since <immintrin.h> takes longer to parse than most kernels do to compile.
#pragma once

#include "affine.h"
#include "arithmetic.h"
#include "locals.h"
#include "masks.h"
#include "memory.h"
#include "vector_kernel.h"

#define DEVSHIM_PUBLIC __attribute__((visibility("default")))
