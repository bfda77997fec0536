// What lies behind the public handles.
#pragma once

#include "lockstep/parallel.hpp"
#include "replica/replica.hpp"

namespace lockstep {

struct Access {
  static Group group(std::shared_ptr<comm::Group> inner) { return Group(std::move(inner)); }
  static const std::shared_ptr<comm::Group>& inner(const Group& group) { return group.group_; }
  static const auto& replica(const DistributedDataParallel& model) { return model.replica_; }
  static const auto& eager(const ModuleRef& module) { return module.eager_; }
  static const auto& script(const ModuleRef& module) { return module.script_; }
};

}  // namespace lockstep
