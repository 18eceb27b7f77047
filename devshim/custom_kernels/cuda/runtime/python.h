// Calls devshim.custom_kernels.cuda.host, which lends torch's threads, compiles, records graphs and shows messages.
#pragma once

#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>
#include <stdexcept>

#include "launch.h"

namespace devshim::python {

// `format` and `arguments` are those of Py_BuildValue. The function returns an integer.
template <class... Arguments>
uint64_t call(const char* function, const char* format, Arguments... arguments) {
  const PyGILState_STATE lock = PyGILState_Ensure();
  static PyObject* host = nullptr;
  if (!host) host = PyImport_ImportModule("devshim.custom_kernels.cuda.host");
  PyObject* const result = host ? PyObject_CallMethod(host, function, format, arguments...) : nullptr;
  const uint64_t value = result && result != Py_None ? PyLong_AsUnsignedLongLong(result) : 0;
  const bool is_interrupted = !result && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt);
  if (is_interrupted)
    PyErr_Clear(), PyErr_SetInterrupt();
  else if (!result)
    PyErr_WriteUnraisable(host);
  Py_XDECREF(result);
  PyGILState_Release(lock);
  if (is_interrupted) throw std::runtime_error("the launch of a CUDA kernel was interrupted");
  if (!result) throw std::runtime_error("this extension was built by devshim, and could not call it");
  return value;
}

inline bool is_capturing() { return call("is_capturing", nullptr); }
inline void warn(const std::string& message) { call("warn", "y", message.c_str()); }

inline Team team() {
  static const uint64_t entry = call("parallel_entry", nullptr);
  return {unsigned(call("thread_count", nullptr)), reinterpret_cast<decltype(Team::run)>(entry)};
}

// The graph owns `work` from here on.
inline void record(std::function<void()> work) {
  using Work = std::function<void()>;
  const char* (*const replay)(Work*) = [](Work* kept) -> const char* {
    static thread_local std::string error;
    try {
      return (*kept)(), nullptr;
    } catch (const std::exception& failure) {
      return (error = failure.what()).c_str();
    }
  };
  void (*const release)(Work*) = [](Work* kept) { delete kept; };
  using Address = unsigned long long;
  call("record", "KKK", Address(new Work(std::move(work))), Address(replay), Address(release));
}

}  // namespace devshim::python
