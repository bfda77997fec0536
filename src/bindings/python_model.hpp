// A torch.nn.Module as a replica's model.
#pragma once

#include <string>
#include <unordered_set>
#include <vector>

#include "bindings/bindings.hpp"
#include "replica/model.hpp"

namespace lockstep::bindings {

/// Holds its wrapper weakly, and nothing else of Python's that the garbage collector could miss.
class PythonModel final : public replica::Model {
 public:
  PythonModel(const py::object& wrapper, const py::object& module);
  ~PythonModel() override;

  const void* identity() const override { return identity_; }
  std::optional<replica::Contents> rescan() override;
  bool training() override;
  std::shared_ptr<comm::Group> group() override;
  void before_round() override { notify("_before_round"); }
  void after_round() override { notify("_after_round"); }

  /// Whether the wrapper hears of rounds, which most do not need.
  void set_notifying(bool notifying) { notifying_ = notifying; }
  /// The submodules, as of the last scan and of `adopt` since.
  bool contains(const py::handle& module) const { return modules_.contains(module.ptr()); }
  void adopt(const py::handle& module) { modules_.insert(module.ptr()); }

 private:
  void notify(const char* method);

  py::weakref wrapper_;
  const void* identity_;
  bool notifying_ = false;
  std::unordered_set<const void*> modules_;
  // The last scan. The keys are held, and the replica holds the tensors that it keeps in step, so
  // none of their addresses is reused.
  std::vector<const void*> addresses_;
  std::vector<py::object> keys_;
};

}  // namespace lockstep::bindings
