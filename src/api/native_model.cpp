#include "api/native_model.hpp"

#include <torch/csrc/jit/api/module.h>

#include "api/access.hpp"

namespace lockstep {
namespace {

template <typename Visit>
void walk(const torch::nn::Module& module, const std::string& prefix, bool named,
          const Visit& visit) {
  for (const auto& item : module.named_parameters(false)) {
    visit(false, prefix, item.key(), item.value());
  }
  for (const auto& item : module.named_buffers(false)) {
    visit(true, prefix, item.key(), item.value());
  }
  if (!named) {
    for (const auto& child : module.children()) {
      walk(*child, prefix, named, visit);
    }
    return;
  }
  for (const auto& child : module.named_children()) {
    walk(*child.value(), prefix + child.key() + '.', named, visit);
  }
}

}  // namespace

ModuleRef::ModuleRef(const torch::jit::Module& module)
    : script_(std::make_shared<torch::jit::Module>(module)) {}

NativeModel::NativeModel(const ModuleRef& module, std::shared_ptr<comm::Group> group,
                         const std::vector<std::string>& ignored)
    : eager_(Access::eager(module)),
      script_(Access::script(module)),
      group_(std::move(group)),
      ignored_(ignored.begin(), ignored.end()) {
  TORCH_CHECK_VALUE(eager_ || script_, "DistributedDataParallel got a null module");
  std::set<std::string> unknown = ignored_;
  each_tensor(true, [&](bool, const std::string& prefix, const std::string& key, const auto&) {
    unknown.erase(prefix + key);
  });
  TORCH_CHECK_VALUE(unknown.empty(), "`ignored` lists '", *unknown.begin(),
                    "', but the module has no parameter or buffer of that name");
}

template <typename Visit>
void NativeModel::each_tensor(bool named, const Visit& visit) const {
  if (eager_) {
    walk(*eager_, "", named, visit);
    return;
  }
  for (const auto& item : script_->named_parameters()) {
    visit(false, "", item.name, item.value);
  }
  for (const auto& item : script_->named_buffers()) {
    visit(true, "", item.name, item.value);
  }
}

std::string NativeModel::name() const {
  std::string name = eager_ ? eager_->name() : script_->type()->name()->name();
  name.erase(0, name.find_last_of(':', name.find('<')) + 1);
  return name.substr(0, name.ends_with("Impl") ? name.rfind('I') : name.size());
}

const void* NativeModel::identity() const {
  return eager_ ? static_cast<const void*>(eager_.get()) : script_->_ivalue().get();
}

bool NativeModel::training() { return eager_ ? eager_->is_training() : script_->is_training(); }

std::optional<replica::Contents> NativeModel::rescan() {
  std::vector<const void*> addresses;
  each_tensor(false, [&](bool, const auto&, const auto&, const at::Tensor& tensor) {
    addresses.push_back(tensor.unsafeGetTensorImpl());
  });
  if (addresses == addresses_) {
    return std::nullopt;
  }
  addresses_ = std::move(addresses);
  replica::Collection found;
  each_tensor(true, [&](bool buffer, const std::string& prefix, const std::string& key,
                        const at::Tensor& tensor) {
    if (tensor.defined()) {
      found.add(buffer, {prefix + key, tensor}, ignored_.contains(prefix + key));
    }
  });
  replica::Contents contents = std::move(found).contents();
  // A C++ module keeps its tensors in any number of members. Whoever holds a buffer when it is
  // first seen counts as the module, and anyone who comes later as a graph that may have saved it.
  std::map<const void*, size_t> holders;
  for (replica::Named& buffer : contents.buffers) {
    const void* address = buffer.tensor.unsafeGetTensorImpl();
    buffer.holders = holders[address] =
        holders_.contains(address) ? holders_[address] : buffer.tensor.use_count() - 1;
  }
  holders_ = std::move(holders);
  return contents;
}

}  // namespace lockstep
