// Gradients that are set by hand open no round, so optimizer steps have to bring a comparison
// about.
//
// A program that moves tensors between its steps is taken to look after the replicas itself. All
// ranks have to arrive at the comparison together, so a step does not count if only some may make
// it: one that changes nothing, one that is heard of twice, or one on a rank's own share of the
// model.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "replica/parameters.hpp"

namespace lockstep::replica {

class Streak {
 public:
  /// `contacts` grows with each round, and with each call that may have carried gradients. Returns
  /// whether the replicas are to be compared.
  bool after_step(uint64_t contacts, const Parameters& parameters, const Addresses& stepped,
                  const std::vector<double>& rates) {
    if (contacts != contacts_) {
      *this = {};
      contacts_ = contacts;
      return false;
    }
    at::Tensor gradient;
    for (const auto& parameter : parameters.all()) {
      if (const at::Tensor& tensor = parameter->tensor(); tensor.grad().defined()) {
        if (stepped.count(tensor.unsafeGetTensorImpl()) == 0) {
          return false;
        }
        gradient = tensor.grad();
      }
    }
    const bool idle = !rates.empty() && std::ranges::count(rates, 0.0) == std::ssize(rates);
    return gradient.defined() && !idle && is_new(gradient) && ++steps_ % kSteps == 0;
  }

 private:
  /// More than the inner loops of meta-learning make.
  static constexpr uint64_t kSteps = 50;

  bool is_new(const at::Tensor& gradient) {
    const int64_t version = gradient.is_inference() ? 0 : gradient._version();
    const bool same = seen_ && seen_->lock() == gradient.getIntrusivePtr() && version == version_;
    seen_.emplace(gradient.getIntrusivePtr());
    version_ = version;
    return !same;
  }

  uint64_t contacts_ = 0;
  uint64_t steps_ = 0;
  std::optional<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> seen_;
  int64_t version_ = 0;
};

}  // namespace lockstep::replica
