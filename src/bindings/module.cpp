#include "bindings/bindings.hpp"

PYBIND11_MODULE(_core, module) {
  lockstep::bindings::bind_watch(module);
  lockstep::bindings::bind_comm(module);
  lockstep::bindings::bind_replica(module);
}
