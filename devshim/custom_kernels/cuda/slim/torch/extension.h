// Takes the place of torch's header, most of which is a C++ frontend that extensions seldom use, and halves the time of
// a build. A file that does not compile with this one is compiled again with the real one.
#pragma once

#include <torch/library.h>
#include <torch/types.h>
#include <torch/utils.h>
#include <torch/version.h>

#ifdef DEVSHIM_USES_PYBIND
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#endif
