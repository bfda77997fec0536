#include "replica/buffers.hpp"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>

#include <set>

#include "replica/batches.hpp"
#include "replica/values.hpp"

namespace lockstep::replica {
namespace {

bool may_be_saved(const Named& buffer) { return buffer.tensor.use_count() > buffer.holders + 1; }

/// Zero for a buffer that cannot be written to as plain memory.
uint64_t shape_of(const at::Tensor& tensor) {
  const bool writable =
      is_plain(tensor) &&
      (tensor.is_contiguous() || at::has_internal_overlap(tensor) != at::MemOverlap::Yes);
  return writable
             ? watch::Hash(tensor.sizes(), tensor.scalar_type(), tensor.device().type()).value()
             : 0;
}

}  // namespace

void Buffers::assign(std::vector<Named> named) {
  deferred_.clear();
  buffers_ = std::move(named);
  watch::Hash names;
  for (const Named& buffer : buffers_) {
    names.add(buffer.name);
  }
  names_ = names.value();
}

uint64_t Buffers::structure() const {
  watch::Hash hash(names_);
  for (const Named& buffer : buffers_) {
    hash.add(shape_of(buffer.tensor));
  }
  return hash.value();
}

std::vector<const Named*> Buffers::common(Meeting& meeting, bool same) const {
  std::vector<const Named*> common;
  for (const Named& buffer : buffers_) {
    if (shape_of(buffer.tensor) != 0) {
      common.push_back(&buffer);
    }
  }
  if (same) {
    return common;
  }
  const auto key = [](const Named* buffer) {
    return watch::Hash(buffer->name, shape_of(buffer->tensor)).value();
  };
  std::vector<uint64_t> own(common.size());
  std::ranges::transform(common, own.begin(), key);
  for (const std::vector<uint64_t>& keys : meeting.gather(own)) {
    const std::set<uint64_t> theirs(keys.begin(), keys.end());
    std::erase_if(common, [&](const Named* buffer) { return !theirs.contains(key(buffer)); });
  }
  return common;
}

void Buffers::follow(Meeting& meeting, bool same, int root) {
  deferred_.clear();
  std::vector<const Named*> buffers = common(meeting, same);
  std::vector<at::Tensor> batched;
  std::erase_if(buffers, [&](const Named* buffer) {
    if (!travels_in_batches(meeting, buffer->tensor)) {
      return false;
    }
    if (meeting.rank() != root &&
        may_be_saved(*buffer)) {  // to compare would be to read the device
      batched.push_back(defer(*buffer));
    } else {
      batched.push_back(buffer->tensor);
    }
    return true;
  });
  broadcast_in_batches(meeting, batched, root);
  compare_with_root(
      meeting, buffers.size(),
      [&](size_t index) -> const at::Tensor& { return buffers[index]->tensor; }, root,
      [&](size_t index, const std::byte* bytes) {
        const Named& buffer = *buffers[index];
        overwrite(may_be_saved(buffer) ? defer(buffer) : buffer.tensor, bytes);
      });
}

const at::Tensor& Buffers::defer(const Named& buffer) {
  const comm::Unrecorded unrecorded;
  const at::Tensor own = buffer.tensor.clone(at::MemoryFormat::Contiguous);
  return deferred_.emplace_back(Deferred{&buffer, own, at::empty_like(own)}).roots;
}

void Buffers::catch_up(bool insist) {
  std::erase_if(deferred_, [&](const Deferred& deferred) {
    const at::Tensor& tensor = deferred.buffer->tensor;
    if (!insist && !tensor.is_cpu()) {  // a steady step does not read the device
      return false;
    }
    if (shape_of(tensor) != shape_of(deferred.own)) {
      return true;
    }
    const at::Tensor roots = deferred.roots.cpu();
    if (!holds(tensor, deferred.own.cpu().const_data_ptr()) ||
        holds(tensor, roots.const_data_ptr())) {
      return true;
    }
    if (may_be_saved(*deferred.buffer) && !insist) {
      return false;
    }
    overwrite(tensor, roots.const_data_ptr());
    return true;
  });
}

}  // namespace lockstep::replica
