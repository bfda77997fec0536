// Jobs, groups and the c10d backend.

#include <pybind11/chrono.h>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "bindings/bindings.hpp"
#include "comm/backend.hpp"

namespace lockstep::bindings {

void bind_comm(py::module_& module) {
  using comm::Group;
  using comm::Job;

  py::class_<Group, std::shared_ptr<Group>>(module, "Group")
      .def("backend", &comm::make_backend)
      .def("next_model", &Group::next_model)
      .def_property_readonly("spans_hosts",
                             [](const Group& group) { return group.circle().spans_hosts(); });

  py::class_<Job, std::shared_ptr<Job>>(module, "Job")
      .def_static(
          "join",
          [](const c10::intrusive_ptr<c10d::Store>& store, int rank, std::vector<int> global_ranks,
             comm::Timeout timeout) {
            return Job::join(*store, rank, std::move(global_ranks), timeout);
          },
          WithoutGil())
      .def("new_group", &Job::new_group)
      .def("find_group", &Job::find_group)
      .def_static("leave_all", &Job::leave_all, WithoutGil());
}

}  // namespace lockstep::bindings
