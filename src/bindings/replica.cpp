// Replicas, and the global hooks that feed them.

#include "replica/replica.hpp"

#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/distributed/c10d/python_comm_hook.h>

#include "api/summary.hpp"
#include "bindings/bindings.hpp"
#include "bindings/python_model.hpp"
#include "replica/shards.hpp"

namespace lockstep::bindings {
namespace {

using replica::Replica;

PythonModel* python_model(const Replica& replica) {
  return dynamic_cast<PythonModel*>(&replica.model());
}

/// Finds the tensors in whatever a forward pass returned: containers, dataclasses, distributions.
void watch_outputs(Replica& replica, const py::handle& output, const py::handle& module_type,
                   int depth) {
  PyObject* object = output.ptr();
  if (THPVariable_Check(object)) {
    replica.watch_output(THPVariable_Unpack(object));
    return;
  }
  const auto visit_all = [&](const py::handle& items, int cost) {
    for (const py::handle item : items) {
      watch_outputs(replica, item, module_type, depth - cost);
    }
  };
  if (depth <= 0 || output.is_none() || PyNumber_Check(object) != 0 || PyUnicode_Check(object)) {
    return;
  }
  if (PyList_Check(object) || PyTuple_Check(object)) {
    visit_all(output, 1);
  } else if (PyDict_Check(object)) {
    visit_all(py::reinterpret_steal<py::object>(PyDict_Values(object)), 1);
  } else if (py::hasattr(output, "__dataclass_fields__")) {
    for (const py::handle name : output.attr("__dataclass_fields__")) {
      watch_outputs(replica, py::getattr(output, name, py::none()), module_type, depth - 1);
    }
  } else if (!py::isinstance(output, module_type) && !PyType_Check(object) &&
             !PyModule_Check(object) && py::hasattr(output, "__dict__")) {
    visit_all(output.attr("__dict__").attr("values")(), 4);  // such objects may reach far
  }
}

/// `parent` is about to take these modules and parameters.
void before_registration(const py::handle& parent, const py::function& newcomers) {
  for (const std::shared_ptr<Replica>& replica : Replica::all()) {
    PythonModel* model = python_model(*replica);
    if (model == nullptr || !model->contains(parent)) {
      continue;
    }
    for (const py::handle newcomer : newcomers()) {
      THPVariable_Check(newcomer.ptr()) ? replica->expect(THPVariable_Unpack(newcomer.ptr()))
                                        : model->adopt(newcomer);
    }
  }
}

std::vector<double> rates_of(const py::iterable& parameter_groups) {
  std::vector<double> rates;
  for (const py::handle group : parameter_groups) {
    const py::object rate = group.attr("get")("lr");
    if (THPVariable_Check(rate.ptr())) {
      const at::Tensor& tensor = THPVariable_Unpack(rate.ptr());
      rates.push_back(tensor.is_cpu() && tensor.numel() == 1 ? tensor.item<double>() : 0);
    } else if (PyFloat_Check(rate.ptr()) || PyLong_Check(rate.ptr())) {
      rates.push_back(rate.cast<double>());
    }
  }
  return rates;
}

/// Returns the replicas whose parameters the optimizer holds.
std::vector<std::shared_ptr<Replica>> after_step(const py::iterable& parameter_groups) {
  if (Replica::all().empty()) {
    return {};
  }
  replica::Addresses stepped;
  for (const py::handle group : parameter_groups) {
    for (const py::handle parameter : group["params"]) {
      if (THPVariable_Check(parameter.ptr())) {
        stepped.insert(THPVariable_Unpack(parameter.ptr()).unsafeGetTensorImpl());
      }
    }
  }
  const std::vector<double> rates = rates_of(parameter_groups);
  const py::gil_scoped_release no_gil;
  return Replica::after_step_of_all(stepped, rates);
}

/// Calls `visit(name, field)`.
void each_field(Stats& stats, const auto& visit) {
  visit("rounds", stats.rounds);
  visit("bytes", stats.bytes);
  visit("early_bytes", stats.early_bytes);
  visit("reducing_seconds", stats.reducing_seconds);
  visit("waiting_seconds", stats.waiting_seconds);
  visit("waiting_for", stats.waiting_for);
  visit("unused_parameters", stats.unused_parameters);
  visit("verified_round", stats.verified_round);
  visit("comparing", stats.comparing);
}

py::dict stats(Replica& replica) {
  Stats stats = replica.stats();
  py::dict fields;
  each_field(stats, [&](const char* name, const auto& field) { fields[name] = field; });
  return fields;
}

std::string tabulate_stats(const py::dict& fields) {
  Stats stats;
  each_field(stats,
             [&]<typename T>(const char* name, T& field) { field = py::cast<T>(fields[name]); });
  return watch::concat(stats);
}

}  // namespace

void bind_replica(py::module_& module) {
  const py::handle module_type =
      py::object(py::module_::import("torch.nn").attr("Module")).release();

  py::class_<Replica, std::shared_ptr<Replica>>(module, "Replica")
      .def(py::init([](const py::object& wrapper, const py::object& inner, std::string name,
                       bool sync_buffers, std::vector<size_t> bucket_bytes,
                       std::pair<uint64_t, uint64_t> identity) {
        return Replica::create(std::make_unique<PythonModel>(wrapper, inner),
                               {std::move(name), sync_buffers, std::move(bucket_bytes)},
                               {identity.first, identity.second});
      }))
      .def("align", &Replica::align, WithoutGil())
      .def("refresh", &Replica::refresh)
      .def("begin_forward", &Replica::begin_forward)
      .def("end_forward", &Replica::end_forward)
      .def("watch_output",
           [module_type](Replica& self, py::object output) {
             if (!at::GradMode::is_enabled()) {
               return output;
             }
             if (THPVariable_Check(output.ptr()) &&
                 replica::needs_a_view_to_be_tapped(THPVariable_Unpack(output.ptr()))) {
               output = output.attr("view_as")(output);
             }
             watch_outputs(self, output, module_type, 10);
             return output;
           })
      .def("forget_group", &Replica::forget_group, WithoutGil())
      .def("detach", &Replica::detach)
      .def_property("syncing", &Replica::syncing, &Replica::set_syncing)
      .def("set_sync_buffers", &Replica::set_sync_buffers)
      .def("set_notifying", [](Replica& self, bool on) { python_model(self)->set_notifying(on); })
      .def("set_comm_hook",
           [](Replica& self, py::object state, py::object hook) {
             self.set_comm_hook(
                 std::make_shared<c10d::PythonCommHook>(std::move(state), std::move(hook)));
           })
      .def("begin_join", &Replica::begin_join)
      .def("end_join", &Replica::end_join, WithoutGil())
      .def("shadow_round", &Replica::shadow_round, WithoutGil())
      .def("verify", &Replica::verify, WithoutGil())
      .def("stats", &stats);

  using replica::Shards;
  py::class_<Shards>(module, "Shards")
      .def(py::init<std::shared_ptr<Replica>, bool>())
      .def("add", &Shards::add)
      .def("is_local", &Shards::is_local)
      .def("step",
           [](Shards& self, const py::iterable& parameter_groups, const py::function& update) {
             const std::vector<double> rates = rates_of(parameter_groups);
             const py::gil_scoped_release no_gil;
             self.step(rates, [&] {
               const py::gil_scoped_acquire gil;
               update();
             });
           })
      .def(
          "assemble",
          [](Shards& self, size_t index, const std::optional<at::Tensor>& own) {
            return self.assemble(index, own.value_or(at::Tensor()));
          },
          WithoutGil())
      .def("cut", &Shards::cut);

  module.def("before_registration", &before_registration);
  module.def("after_step", &after_step);
  module.def("tabulate_stats", &tabulate_stats);
  module.def("note_use", &note_use);
  module.def("take_summary", &take_summary);
}

}  // namespace lockstep::bindings
