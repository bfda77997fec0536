// Making the ranks' tensors equal, and saying so when their models are not.
#pragma once

#include <c10/util/FunctionRef.h>

#include <vector>

#include "replica/meeting.hpp"
#include "replica/parameters.hpp"

namespace lockstep::replica {

/// For ranks whose structure hashes differ. Names the first few parameters that do.
[[noreturn]] void refuse_different_models(Meeting& meeting, const Parameters& parameters);

bool holds(const at::Tensor& tensor, const void* bytes);
void overwrite(const at::Tensor& tensor, const void* bytes);

/// Calls `differs(index, bytes)` for each of `count` tensors whose values are not the root's.
void compare_with_root(Meeting& meeting, size_t count,
                       c10::function_ref<const at::Tensor&(size_t)> tensor, int root,
                       c10::function_ref<void(size_t, const std::byte*)> differs);

/// Gives these tensors the root's values. Those that have them already are not written to.
void follow(Meeting& meeting, const std::vector<at::Tensor>& tensors, int root);

}  // namespace lockstep::replica
