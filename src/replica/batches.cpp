#include "replica/batches.hpp"

#include <ATen/ATen.h>

#include <map>

namespace lockstep::replica {
namespace {

using comm::Flat;

/// Some tensors of one dtype and one type of device, end to end.
struct Batch {
  std::vector<at::Tensor> tensors;
  size_t bytes = 0;
  comm::DeviceEngine* engine = nullptr;

  c10::Device device() const { return engine != nullptr ? engine->device() : tensors[0].device(); }

  /// A lone tensor needs no copy.
  at::Tensor joined() const {
    std::vector<at::Tensor> parts;
    parts.reserve(tensors.size());
    for (const at::Tensor& tensor : tensors) {
      parts.push_back(tensor.to(device()).contiguous().view(-1));
    }
    return parts.size() == 1 ? parts[0] : at::cat(parts);
  }

  void take(const at::Tensor& flat) const {
    std::vector<at::Tensor> targets;
    std::vector<at::Tensor> parts;
    int64_t offset = 0;
    for (size_t i = 0; i < tensors.size(); offset += tensors[i++].numel()) {
      const at::Tensor part = flat.narrow(0, offset, tensors[i].numel()).view(tensors[i].sizes());
      if (tensors[i].is_inference()) {  // CUDA's batched copy insists on counting its version
        tensors[i].copy_(part);
      } else {
        targets.push_back(tensors[i]);
        parts.push_back(part);
      }
    }
    if (!targets.empty()) {
      at::_foreach_copy_(targets, parts);
    }
  }
};

std::vector<Batch> cut(const Meeting& meeting, const std::vector<at::Tensor>& tensors) {
  std::vector<Batch> batches;
  std::map<std::pair<c10::DeviceType, at::ScalarType>, size_t> open;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() == 0) {
      continue;
    }
    const auto [entry, first] = open.try_emplace({tensor.device().type(), tensor.scalar_type()});
    if (first || batches[entry->second].bytes + tensor.nbytes() > kUsualBucket) {
      entry->second = batches.size();
      batches.emplace_back().engine = meeting.group().engine_for(tensor.device());
    }
    Batch& batch = batches[entry->second];
    batch.tensors.push_back(tensor);
    batch.bytes += tensor.nbytes();
  }
  return batches;
}

/// The engine's channel is also that of the user's calls, and of every other model.
void run_on_engine(const Meeting& meeting, const Batch& batch,
                   const comm::DeviceEngine::Start& start) {
  watch::Signature signature = meeting.signature();
  signature.count = static_cast<int64_t>(batch.bytes);
  batch.engine->run(signature, meeting.group().timeout(), start, true);
}

}  // namespace

bool travels_in_batches(const Meeting& meeting, const at::Tensor& tensor) {
  return !tensor.is_cpu() || meeting.group().engine_for(c10::kCPU) != nullptr;
}

at::Tensor in_memory_order(const at::Tensor& dense) {
  return dense.detach().as_strided({dense.numel()}, {1});
}

comm::WorkPtr start_sum(c10d::Backend& backend, const at::Tensor& flat) {
  std::vector tensors{flat.is_complex() ? at::view_as_real(flat) : flat};
  return backend.allreduce(tensors);
}

void average_in_batches(Meeting& meeting, const std::vector<at::Tensor>& tensors, int divisor) {
  const comm::Unrecorded unrecorded;
  for (const Batch& batch : cut(meeting, tensors)) {
    const at::Tensor flat = batch.joined();
    if (batch.engine != nullptr) {
      flat.div_(divisor);  // first, or half precision might overflow
      run_on_engine(meeting, batch,
                    [&](c10d::Backend& backend) { return start_sum(backend, flat); });
    } else {
      const Flat staged(flat, Flat::Use::update);
      meeting.run([&](Collectives& ranks, Wait& call) {
        ranks.all_reduce(call, staged.bytes(), staged.bytes(),
                         {comm::kernel_dtype(flat.scalar_type()), shm::ReduceOp::sum, divisor});
      });
      staged.write_back();
    }
    if (!flat.is_alias_of(batch.tensors[0])) {
      batch.take(flat);
    }
  }
}

void broadcast_in_batches(Meeting& meeting, const std::vector<at::Tensor>& tensors, int root) {
  if (meeting.size() == 1) {
    return;
  }
  const comm::Unrecorded unrecorded;
  for (const Batch& batch : cut(meeting, tensors)) {
    const at::Tensor& first = batch.tensors[0];
    const auto count = static_cast<int64_t>(batch.bytes / first.itemsize());
    const at::Tensor flat = meeting.rank() == root
                                ? batch.joined().resolve_conj().resolve_neg()
                                : at::empty({count}, first.options().device(batch.device()));
    if (batch.engine != nullptr) {
      std::vector bytes{flat.view(at::kByte)};
      run_on_engine(meeting, batch, [&](c10d::Backend& backend) {
        return backend.broadcast(bytes, {.rootRank = root});
      });
    } else {
      meeting.run(
          [&](Collectives& ranks, Wait& call) { comm::ops::broadcast(ranks, call, flat, root); });
    }
    if (meeting.rank() != root) {
      batch.take(flat);
    }
  }
}

}  // namespace lockstep::replica
