#include "replica/parameters.hpp"

#include "watch/hash.hpp"
#include "watch/text.hpp"

namespace lockstep::replica {

void Parameters::assign(const std::vector<Named>& named, const std::weak_ptr<Listener>& listener) {
  std::vector<std::shared_ptr<Parameter>> parameters;
  watch::Hash names;
  for (const auto& [name, tensor, holders] : named) {
    if (!tensor.is_leaf()) {  // a stand-in, as under functional_call
      continue;
    }
    Parameter& parameter = *parameters.emplace_back(Tap::of(tensor)->subscribe(listener));
    if (parameter.name.empty() && !agreed_.empty() && tensor.grad().defined()) {
      parameter.tap->touched = true;  // its gradient may have come before the hook did
    }
    parameter.name = name;
    names.add(name);
  }
  current_ = std::move(parameters);
  names_ = names.value();
  expected_.clear();
}

void Parameters::expect(const at::Tensor& tensor, const std::weak_ptr<Listener>& listener) {
  if (tensor.is_leaf()) {
    expected_.push_back(Tap::of(tensor)->subscribe(listener));
  }
}

void Parameters::arm() const {
  const int pass = current_pass();
  for (const auto& parameter : current_) {
    if (!parameter->tap->armed_in(pass)) {
      parameter->tap->arm();
    }
  }
}

void Parameters::agree() {
  expected_.clear();
  if (agreed_ != current_) {
    for (const auto& parameter : agreed_) {
      parameter->fresh = true;  // should it ever come back
    }
    agreed_ = current_;
  }
  for (const auto& parameter : agreed_) {
    parameter->fresh = false;
  }
}

std::vector<Named> Parameters::named() const {
  std::vector<Named> named;
  named.reserve(current_.size());
  for (const auto& parameter : current_) {
    named.push_back({parameter->name, parameter->tensor()});
  }
  return named;
}

c10::Device Parameters::device() const {
  const auto found = std::ranges::find_if(current_, [](const auto& parameter) {
    return !parameter->tensor().is_cpu() && !parameter->tensor().is_meta();
  });
  return found == current_.end() ? c10::kCPU : (*found)->tensor().device();
}

uint64_t Parameters::structure() const {
  watch::Hash hash(names_);
  for (const auto& parameter : current_) {
    const at::Tensor& tensor = parameter->tensor();
    TORCH_CHECK_NOT_IMPLEMENTED(
        is_plain(tensor), "Lockstep cannot keep the parameter '", watch::printable(parameter->name),
        "' in step: it is sparse, nested, quantized, on the meta device, or a tensor subclass such "
        "as DTensor. List it "
        "in the module's _ddp_params_and_buffers_to_ignore, and synchronise it yourself.");
    hash.add(tensor.sizes(), tensor.scalar_type(), tensor.device().type());
  }
  return hash.value();
}

}  // namespace lockstep::replica
