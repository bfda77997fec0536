// The commonest call by the shortest way. A small all-reduce takes less time than c10d's lists,
// options and reference counts do.
#pragma once

#include "comm/group.hpp"
#include "comm/operations.hpp"

namespace lockstep::comm {

struct Prepared {
  at::ScalarType dtype;
  c10d::ReduceOp::RedOpType op;
  int ranks;
  Reducer reducer;
  Signature signature;
};

/// Inlined, the address would be looked up again at each use.
[[gnu::noinline]] inline std::optional<Prepared>& last_prepared() {
  thread_local std::optional<Prepared> storage;
  return storage;
}

/// Pairs with the backend's all-reduce. Returns false, having done nothing, for a call that needs
/// it.
inline bool all_reduce_directly(Group& group, const at::Tensor& tensor,
                                c10d::ReduceOp::RedOpType op) {
  std::optional<Prepared>& last = last_prepared();
  const at::ScalarType dtype = tensor.scalar_type();
  const int ranks = group.circle().size();
  if (!is_flat(tensor) || group.engine_for(c10::kCPU) != nullptr) [[unlikely]] {
    return false;
  }
  if (!last || last->dtype != dtype || last->op != op || last->ranks != ranks) [[unlikely]] {
    const Reducer reducer(op, dtype, ranks);
    if (!reducer.is_plain()) {
      return false;
    }
    last = {dtype,
            op,
            ranks,
            reducer,
            {.operation = "all_reduce",
             .dtype = dtype_name(dtype),
             .reduce_op = reducer.name(),
             .detail = 1}};
  }
  last->signature.count = tensor.numel();
  const shm::Bytes bytes = bytes_of(tensor);
  group.calls()->run(last->signature, group.timeout(), [&](shm::Collectives& all, Wait& wait) {
    all.all_reduce(wait, bytes, bytes, last->reducer.reduction());
  });
  return true;
}

}  // namespace lockstep::comm
