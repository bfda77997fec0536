// Keeps the memory of large gradients from one backward pass to the next.
//
// zero_grad() frees the gradients, malloc hands their pages back, and the next pass faults each one
// in again, which costs more than averaging it. So PyTorch's CPU allocator is wrapped: in a pass
// that a replica takes part in, a request for just the size of one of its gradients gets a block
// that was freed before. Gradients stay ordinary tensors in private memory, and a block is reused
// only when nothing holds it any more.
#pragma once

#include <cstddef>
#include <vector>

namespace lockstep::replica {

/// One replica's share of the pool: at most one block for each of its large gradients.
class Reservation {
 public:
  Reservation() = default;
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation() { assign({}); }

  /// Takes the sizes in bytes of the gradients that the last round has averaged.
  void assign(std::vector<size_t> sizes);
  /// The rest of this thread's current backward pass may draw on the pool.
  static void serve_current_pass();

 private:
  std::vector<size_t> sizes_;
};

}  // namespace lockstep::replica
