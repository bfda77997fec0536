#include "replica/values.hpp"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>

#include <cstring>
#include <map>
#include <set>

#include "replica/batches.hpp"

namespace lockstep::replica {
namespace {

using comm::Flat;
using watch::concat;

/// Small tensors travel together, up to this much at a time.
constexpr size_t kComparedAtOnce = size_t{4} << 20;

bool holds(const at::Tensor& tensor, const void* bytes) {
  return tensor.numel() == 0 || std::memcmp(Flat(tensor, Flat::Use::read).tensor().const_data_ptr(),
                                            bytes, tensor.nbytes()) == 0;
}

/// Autograd is told, so that a graph that saved the old values fails and does not use the new.
void overwrite(const at::Tensor& tensor, const void* bytes) {
  const Flat flat(tensor, Flat::Use::write);
  flat.bytes().copy_from(static_cast<const std::byte*>(bytes));
  flat.write_back();
  if (!tensor.is_inference()) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

/// Calls `differs(index, bytes)` for each tensor whose values are not the root's.
template <typename Tensor, typename Differs>
void compare_with_root(Meeting& meeting, size_t count, Tensor tensor, int root, Differs differs) {
  if (count == 0 || meeting.size() == 1) {
    return;
  }
  meeting.run([&](Collectives& ranks, Wait& call) {
    for (size_t first = 0, last = 0; first < count; first = last) {
      size_t total = 0;
      for (; last < count && (last == first || total + tensor(last).nbytes() <= kComparedAtOnce);
           ++last) {
        total += tensor(last).nbytes();
      }
      const auto batch = std::make_unique_for_overwrite<std::byte[]>(total);
      const auto each = [&](const auto& visit) {
        for (size_t index = first, offset = 0; index < last; offset += tensor(index++).nbytes()) {
          visit(index, batch.get() + offset);
        }
      };
      if (ranks.rank() == root) {
        each([&](size_t index, std::byte* place) {
          Flat(tensor(index), Flat::Use::read).bytes().copy_to(place);
        });
      }
      ranks.broadcast(call, {batch.get(), total}, root);
      if (ranks.rank() != root) {
        each([&](size_t index, const std::byte* place) {
          if (!holds(tensor(index), place)) {
            differs(index, place);
          }
        });
      }
    }
  });
}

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

void refuse_different_models(Meeting& meeting, const Parameters& parameters) {
  std::vector<std::vector<std::string>> own;
  for (const auto& parameter : parameters.all()) {
    const at::Tensor& tensor = parameter->tensor();
    own.push_back(
        {parameter->name,
         concat(comm::dtype_name(tensor.scalar_type()).text, tensor.sizes(),
                tensor.is_cpu() ? "" : concat(" on ", c10::Device(tensor.device().type())))});
  }
  std::map<std::string, std::vector<std::string>> shapes;
  int rank = 0;
  for (const auto& list : meeting.gather(own)) {
    for (const auto& entry : list) {
      shapes.try_emplace(entry[0], meeting.size(), "missing").first->second[rank] = entry[1];
    }
    ++rank;
  }
  std::erase_if(shapes, [](const auto& entry) { return unanimous(entry.second, std::identity()); });
  constexpr size_t kShown = 3;
  std::string line;
  size_t shown = 0;
  for (auto entry = shapes.begin(); entry != shapes.end() && shown < kShown; ++entry, ++shown) {
    line += concat(shown == 0 ? "" : ", ", entry->first, " is ", entry->second[meeting.rank()]);
  }
  watch::raise(
      {watch::Fault::mismatch,
       meeting.report(concat("the ranks' models differ in ", shapes.size(),
                             shapes.size() == 1 ? " parameter" : " parameters", ", at ",
                             meeting.signature().title, '.'),
                      line,
                      "Every rank has to build the same model, and make the same changes to it "
                      "later. Does a size depend on this rank's share of the data?")});
}

void follow(Meeting& meeting, const std::vector<at::Tensor>& tensors, int root) {
  compare_with_root(
      meeting, tensors.size(), [&](size_t index) -> const at::Tensor& { return tensors[index]; },
      root, [&](size_t index, const std::byte* bytes) { overwrite(tensors[index], bytes); });
}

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
  std::vector<bool> saved;  // these wait for a later round: to compare would be to read the device
  std::erase_if(buffers, [&](const Named* buffer) {
    if (!travels_in_batches(meeting, buffer->tensor)) {
      return false;
    }
    saved.push_back(may_be_saved(*buffer));
    batched.push_back(buffer->tensor);
    return true;
  });
  broadcast_in_batches(meeting, batched, root, saved);
  compare_with_root(
      meeting, buffers.size(),
      [&](size_t index) -> const at::Tensor& { return buffers[index]->tensor; }, root,
      [&](size_t index, const std::byte* bytes) {
        const Named& buffer = *buffers[index];
        if (!may_be_saved(buffer)) {
          overwrite(buffer.tensor, bytes);
          return;
        }
        const comm::Unrecorded unrecorded;
        const at::Tensor own = buffer.tensor.clone(at::MemoryFormat::Contiguous);
        deferred_.push_back({&buffer, own, at::empty_like(own)});
        comm::bytes_of(deferred_.back().roots).copy_from(bytes);
      });
}

void Buffers::catch_up(bool insist) {
  std::erase_if(deferred_, [&](const Deferred& deferred) {
    const at::Tensor& tensor = deferred.buffer->tensor;
    if (shape_of(tensor) != shape_of(deferred.own) ||
        !holds(tensor, deferred.own.const_data_ptr())) {
      return true;
    }
    if (may_be_saved(*deferred.buffer) && !insist) {
      return false;
    }
    overwrite(tensor, deferred.roots.const_data_ptr());
    return true;
  });
}

}  // namespace lockstep::replica
