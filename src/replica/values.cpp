#include "replica/values.hpp"

#include <ATen/ATen.h>

#include <cstring>
#include <map>

namespace lockstep::replica {
namespace {

using comm::Flat;
using watch::concat;

/// Small tensors travel together, up to this much at a time.
constexpr size_t kComparedAtOnce = size_t{4} << 20;

}  // namespace

bool holds(const at::Tensor& tensor, const void* bytes) {
  return tensor.numel() == 0 || std::memcmp(Flat(tensor, Flat::Use::read).tensor().const_data_ptr(),
                                            bytes, tensor.nbytes()) == 0;
}

void overwrite(const at::Tensor& tensor, const void* bytes) {
  const Flat flat(tensor, Flat::Use::write);
  flat.bytes().copy_from(static_cast<const std::byte*>(bytes));
  flat.write_back();
  note_change(tensor);
}

void compare_with_root(Meeting& meeting, size_t count,
                       c10::function_ref<const at::Tensor&(size_t)> tensor, int root,
                       c10::function_ref<void(size_t, const std::byte*)> differs) {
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

}  // namespace lockstep::replica
