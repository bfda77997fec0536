// Collectives on tensors that do not travel where they lie: on an engine, or from a device through
// the host's memory. Small tensors go together, in a copy. On an engine, nothing here waits for the
// device or reads its memory.
#pragma once

#include <vector>

#include "replica/meeting.hpp"

namespace lockstep::replica {

/// As PyTorch's own wrapper, for which GPUs and communication hooks are tuned.
inline constexpr size_t kUsualBucket = size_t{25} << 20;

/// Whether the tensor is one for these functions. May communicate: see DeviceEngine::carries.
bool travels_in_batches(const Meeting& meeting, const at::Tensor& tensor);

/// The elements of a dense tensor, as they lie in memory.
at::Tensor in_memory_order(const at::Tensor& dense);

/// Starts the sum of a flat tensor over the ranks.
comm::WorkPtr start_sum(c10d::Backend& backend, const at::Tensor& flat);

/// Replaces each with its sum over the ranks, divided by `divisor`.
void average_in_batches(Meeting& meeting, const std::vector<at::Tensor>& tensors, int divisor);

/// Gives them the root's values.
void broadcast_in_batches(Meeting& meeting, const std::vector<at::Tensor>& tensors, int root);

}  // namespace lockstep::replica
