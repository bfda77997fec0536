// A LibTorch or TorchScript module as a replica's model.
#pragma once

#include <set>

#include "lockstep/parallel.hpp"
#include "replica/model.hpp"

namespace lockstep {

class NativeModel final : public replica::Model {
 public:
  NativeModel(const ModuleRef& module, std::shared_ptr<comm::Group> group,
              const std::vector<std::string>& ignored);

  /// Of the module's type, for reports.
  std::string name() const;

  const void* identity() const override;
  std::optional<replica::Contents> rescan() override;
  bool training() override;
  std::shared_ptr<comm::Group> group() override { return group_; }
  void before_round() override {
    if (on_round) {
      on_round();
    }
  }

  std::function<void()> on_round;

 private:
  /// Calls `visit(is_buffer, prefix, key, tensor)`. The prefix is left empty unless `named`.
  template <typename Visit>
  void each_tensor(bool named, const Visit& visit) const;

  std::shared_ptr<torch::nn::Module> eager_;
  std::shared_ptr<torch::jit::Module> script_;
  std::shared_ptr<comm::Group> group_;
  std::set<std::string> ignored_;
  std::optional<std::vector<const void*>> addresses_;  // the replica holds these tensors
  std::map<const void*, size_t> holders_;
};

}  // namespace lockstep
