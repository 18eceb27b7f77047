/* See variants.h. */
#define WITHOUT_VNNI
#include "avx512_panels.c"
