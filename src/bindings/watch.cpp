// Python as the watch's language, and what `lockstep status` reads.

#include <fcntl.h>
#include <torch/csrc/Exceptions.h>
#include <unistd.h>

#include <csignal>

#include "bindings/bindings.hpp"
#include "watch/board.hpp"
#include "watch/census.hpp"
#include "watch/language.hpp"
#include "watch/report.hpp"
#include "watch/text.hpp"

namespace lockstep::bindings {
namespace {

using namespace py::literals;

/// PyTorch's translator takes this to its Python type, also from inside backward and futures.
struct PythonError : torch::PyTorchError {
  PythonError(PyObject* type, std::string message) : PyTorchError(std::move(message)), type(type) {}
  PyObject* python_type() override { return type; }

  PyObject* type;
};

/// A file's name may hold bytes that are no text.
std::string shown(const py::str& text) {
  PyObject* bytes = PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace");
  return watch::printable(std::string_view(py::reinterpret_steal<py::bytes>(bytes)));
}

std::atomic<bool> exiting{false};

class Python final : public watch::Language {
 public:
  Python(py::function call_site, const py::dict& errors) : call_site_(std::move(call_site)) {
    using watch::Fault;
    for (const auto& [fault, name] : {std::pair(Fault::mismatch, "mismatch"),
                                      {Fault::deadlock, "deadlock"},
                                      {Fault::peer_lost, "peer_lost"},
                                      {Fault::divergence, "divergence"},
                                      {Fault::timeout, "other"},
                                      {Fault::closed, "other"}}) {
      errors_[fault] = errors[name];
    }
  }

  std::string call_site() const override {
    if (Py_IsInitialized() == 0) {
      return {};
    }
    const py::gil_scoped_acquire gil;
    return shown(call_site_());
  }

  // Other signals wait for the call to end, as on any backend: their handlers often communicate.
  void check_interrupt() const override {
    if (gettid() != getpid() || Py_IsInitialized() == 0) {
      return;
    }
    const py::gil_scoped_acquire gil;
    if (PyOS_InterruptOccurred() == 0) {
      return;
    }
    const py::object handler = py::module_::import("signal").attr("getsignal")(SIGINT);
    if (PyCallable_Check(handler.ptr()) != 0) {
      handler(SIGINT, py::module_::import("sys").attr("_getframe")());
    }
  }

  [[noreturn]] void raise(const watch::Failure& failure) const override {
    // A daemon thread that returned to Python now would abort the process.
    while (exiting && gettid() != getpid() && !watch::census::in_helper()) {
      pause();
    }
    throw PythonError(errors_.at(failure.fault).ptr(), failure.report);
  }

 private:
  py::function call_site_;
  std::map<watch::Fault, py::object> errors_;
};

py::list read_board(const std::string& path) {
  const watch::Board board(std::make_shared<shm::Arena>(
      shm::Segment(shm::Descriptor(open(path.c_str(), O_RDWR | O_CLOEXEC), "open " + path))));
  py::list ranks;
  int seat = 0;
  for (const watch::Member& member : board.members()) {
    const watch::Status status = board.read(seat++);
    const auto [doing, site] = watch::describe(status);
    ranks.append(py::dict(
        "rank"_a = member.global_rank, "pid"_a = member.pid, "host"_a = member.host_name,
        "alive"_a = !status.gone(), "waiting"_a = !status.waits.empty(), "doing"_a = doing,
        "site"_a = site.empty() ? status.progress.site : site, "rounds"_a = status.progress.rounds,
        "waiting_seconds"_a = status.progress.waiting_seconds));
  }
  return ranks;
}

}  // namespace

void bind_watch(py::module_& module) {
  module.def("set_language", [](py::function call_site, const py::dict& errors) {
    watch::set_language(*new Python(std::move(call_site), errors));
  });
  module.def("begin_exit", [] { exiting = true; });
  module.def("printable", &shown);
  module.def("read_board", &read_board);
}

}  // namespace lockstep::bindings
