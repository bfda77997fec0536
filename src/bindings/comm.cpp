// Jobs, groups and the c10d backend.

#include <pybind11/chrono.h>
#include <pybind11/functional.h>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "bindings/bindings.hpp"
#include "comm/backend.hpp"
#include "comm/start.hpp"

namespace lockstep::bindings {

void bind_comm(py::module_& module) {
  using comm::EngineOffer;
  using comm::Group;
  using comm::Job;
  using comm::Place;

  py::class_<Place>(module, "Place")
      .def_readonly("rank", &Place::rank)
      .def_readonly("size", &Place::size)
      .def_readonly("local_rank", &Place::local_rank)
      .def_readonly("local_size", &Place::local_size)
      .def_readonly("address", &Place::address)
      .def_readonly("port", &Place::port);
  module.def("discover", &comm::discover);
  module.def("rank_variables", &comm::rank_variables);
  module.def("start", &comm::start, WithoutGil());
  module.def("raise_rank_0_absent", &comm::raise_rank_0_absent);

  py::class_<Group, std::shared_ptr<Group>>(module, "Group")
      .def("backend", &comm::make_backend)
      .def("set_engine",
           [](Group& group, const c10::Device& device, decltype(EngineOffer::make) make,
              decltype(EngineOffer::identify) identify, bool exclusive) {
             group.set_engine({device.type(), std::move(make), std::move(identify), exclusive});
           })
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
