// A group behind c10d's interface.
#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/group.hpp"

namespace lockstep::comm {

/// Shutting the `default_group`'s backend down leaves the job.
c10::intrusive_ptr<c10d::Backend> make_backend(std::shared_ptr<Group> group, bool default_group);

/// For C++ users, whose blocking collectives give no Work: making one would cost more than the
/// call.
c10::intrusive_ptr<c10d::Backend> make_bare_backend(std::shared_ptr<Group> group);

}  // namespace lockstep::comm
