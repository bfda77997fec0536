// The parts of the extension module.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace lockstep::bindings {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_watch(py::module_& module);
void bind_comm(py::module_& module);
void bind_replica(py::module_& module);

}  // namespace lockstep::bindings
