#include "replica/model.hpp"

namespace lockstep::replica {

void Collection::add(bool buffer, const Named& named, bool ignored) {
  Found& found = (buffer ? buffers_ : parameters_)
                     .try_emplace(named.tensor.unsafeGetTensorImpl(), Found{named})
                     .first->second;
  found.named.name = std::min(found.named.name, named.name);
  found.ignored |= ignored;
}

Contents Collection::contents() && {
  const auto sorted = [](std::map<const void*, Found>& all) {
    std::vector<Named> list;
    for (auto& [address, found] : all) {
      if (!found.ignored) {
        list.push_back(std::move(found.named));
      }
    }
    std::ranges::sort(list, {}, &Named::name);
    return list;
  };
  return {sorted(parameters_), sorted(buffers_)};
}

}  // namespace lockstep::replica
