#include "shm/team.hpp"

#include <algorithm>

namespace lockstep::shm {
namespace {

constexpr size_t kCacheLine = 64;

size_t longest_of(std::span<const Bytes> parts) {
  return std::ranges::max(parts, {}, &Bytes::size).size();
}

}  // namespace

Sizes Sizes::for_ranks(int ranks) {
  Sizes sizes;
  const auto count = static_cast<size_t>(ranks);
  sizes.slot = std::max(sizes.slot, count * (size_t{8} << 10));
  sizes.whole = ranks <= 2 ? sizes.whole : std::max(size_t{128} << 10, count << 10) / count;
  return sizes;
}

// The region holds a doorbell, then two rows of lanes, then two rows of bulk slots.
Team::Team(const Party& party, Sizes sizes)
    : Collectives(party.me, static_cast<int>(party.ranks.size())),
      ranks_(party.ranks),
      patience_(party.patience),
      sizes_(sizes),
      lane_bytes_(round_up(kCacheLine + sizes.small, kLine)),
      bulk_offset_(round_up(kLine + 2 * ranks_.size() * lane_bytes_, 4096)),
      share_(sizes.slot / ranks_.size() / kCacheLine * kCacheLine),
      region_(party.arena, party.key, bulk_offset_ + 2 * ranks_.size() * sizes.slot, size()),
      sources_(ranks_.size()) {}

void Team::prepare(bool bulk) {
  region_.commit(0, bulk_offset_ + (bulk ? 2 * ranks_.size() * sizes_.slot : 0));
  memory_ = region_.data();
  has_bulk_ = bulk;
}

inline Team::Slots Team::row(size_t offset, size_t bytes) const {
  const auto stride = static_cast<ptrdiff_t>(bytes);
  if (step_ % 2 == 0) {
    return {memory_ + offset, stride};
  }
  return size() == 2 ? Slots{memory_ + offset + bytes, -stride}
                     : Slots{memory_ + offset + ranks_.size() * bytes, stride};
}

inline Team::Slots Team::slots(size_t bytes) {
  const bool bulk = bytes > sizes_.small;
  if (bulk ? !has_bulk_ : memory_ == nullptr) [[unlikely]] {
    prepare(bulk);
  }
  // A longer payload keeps off the flag's line, which the others are polling.
  static_assert(sizeof(Flag) + kTiny == kCacheLine);
  return bulk ? row(bulk_offset_, sizes_.slot)
              : row(kLine + (bytes <= kTiny ? sizeof(Flag) : kCacheLine), lane_bytes_);
}

void Team::step(Call& call) {
  const auto flag = [lanes = row(kLine, lane_bytes_)](int peer) -> Flag& {
    return *reinterpret_cast<Flag*>(lanes[peer]);
  };
  flag(rank()).signature = call.signature();
  flag(rank()).step.store(step_, std::memory_order_release);

  const auto arrived = [&](int peer) {
    return peer == rank() || flag(peer).step.load(std::memory_order_acquire) == step_;
  };
  int next = 0;
  bool agreed = true;
  auto& doorbell = *reinterpret_cast<Doorbell*>(memory_);
  doorbell.wait(
      patience_,
      [&] {
        for (; next < size() && arrived(next); ++next) {
          agreed &= next == rank() || flag(next).signature == call.signature();
        }
        return next == size();
      },
      [&] {
        std::vector<int> missing;
        for (int peer = next; peer < size(); ++peer) {
          if (!arrived(peer)) {
            missing.push_back(ranks_[peer]);
          }
        }
        call.waiting_for(missing);
      });
  // Sleepers need the last flag, and whoever raised that one gets here without sleeping.
  doorbell.ring();
  ++step_;
  if (!agreed) [[unlikely]] {
    call.mismatched();
  }
}

void Team::barrier(Call& call) {
  slots(0);
  step(call);
}

void Team::broadcast(Call& call, const Bytes& data, int root) {
  if (size() == 1) {
    return;
  }
  size_t done = 0;
  do {
    const Bytes chunk = data.slice(done, sizes_.slot);
    const Slots slot = slots(chunk.size());
    if (rank() == root) {
      chunk.copy_to(slot[root]);
    }
    step(call);
    if (rank() != root) {
      chunk.copy_from(slot[root], copy_for(data.size()));
    }
    done += chunk.size();
  } while (done < data.size());
}

void Team::all_gather(Call& call, const Bytes& input, std::span<const Bytes> outputs) {
  const size_t longest = longest_of(outputs);
  const Copy how = copy_for(longest * outputs.size());
  size_t done = 0;
  do {
    const size_t length = std::min(longest - done, sizes_.slot);
    const Slots slot = slots(length);
    input.slice(done, length).copy_to(slot[rank()]);
    step(call);
    for (int peer = 0; peer < size(); ++peer) {
      const Bytes output = outputs[peer].slice(done, length);
      peer == rank() ? output.copy_from(input.slice(done, length), how)
                     : output.copy_from(slot[peer], how);
    }
    done += length;
  } while (done < longest);
}

void Team::all_reduce(Call& call, const Bytes& input, const Bytes& output,
                      const Reduction& reduction) {
  if (size() == 1 && !reduction.divides()) {
    output.copy_from(input);
  } else if (input.size() <= sizes_.whole) {
    all_reduce_whole(call, input, output, reduction);
  } else {
    all_reduce_sliced(call, input, output, reduction);
  }
}

// One step. Each rank reads everything: N times the data.
void Team::all_reduce_whole(Call& call, const Bytes& input, const Bytes& output,
                            const Reduction& reduction) {
  const Slots slot = slots(input.size());
  input.copy_to(slot[rank()]);
  step(call);
  output.each([&](std::byte* data, size_t at, size_t length) {
    reduce_into(data, input.slice(at, length), slot, at, reduction);
  });
}

// The data is cut into chunks, and each chunk into one slice per rank. A chunk takes two steps:
// ranks hand each other their slices, then publish the slice that they reduced. Both halves share
// a slot, so the second step of a chunk is the first of the next. Each rank reads twice the data.
void Team::all_reduce_sliced(Call& call, const Bytes& input, const Bytes& output,
                             const Reduction& reduction) {
  const size_t chunk_bytes = share_ * ranks_.size();
  const size_t chunks = (input.size() + chunk_bytes - 1) / chunk_bytes;
  const auto slice = [&](const Bytes& data, size_t index, int owner) {
    const Bytes chunk = data.slice(index * chunk_bytes, chunk_bytes);
    const size_t length = round_up((chunk.size() + ranks_.size() - 1) / ranks_.size(), kCacheLine);
    return chunk.slice(static_cast<size_t>(owner) * length, length);
  };
  const auto place = [&](int owner) { return static_cast<size_t>(owner) * share_; };

  Slots previous{};
  for (size_t index = 0; index <= chunks; ++index) {
    const Slots slot = slots(sizes_.slot);
    const auto result_of = [&](int owner) { return slot[owner] + place(owner); };
    if (index > 0) {
      std::byte* result = result_of(rank());
      reduce_into(result, slice(input, index - 1, rank()), previous, place(rank()), reduction);
      slice(output, index - 1, rank()).copy_from(result);
    }
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank()) {
        slice(input, index, peer).copy_to(slot[rank()] + place(peer));
      }
    }
    step(call);
    for (int peer = 0; index > 0 && peer < size(); ++peer) {
      if (peer != rank()) {
        slice(output, index - 1, peer).copy_from(result_of(peer));
      }
    }
    previous = slot;
  }
}

inline void Team::reduce_into(std::byte* target, const Bytes& own, Slots from, size_t offset,
                              const Reduction& reduction) {
  own.each([&](std::byte* data, size_t at, size_t length) {
    for (int peer = 0; peer < size(); ++peer) {
      sources_[peer] = peer == rank() ? data : from[peer] + offset + at;
    }
    reduction(target + at, sources_, length);
  });
}

template <typename Take>
void Team::deal(Call& call, std::span<const Bytes> inputs, size_t longest, Take take) {
  const size_t share = std::min(share_, round_up(longest, sizeof(uint64_t)));
  size_t done = 0;
  do {
    const Slots slot = slots(share * ranks_.size());
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank()) {
        inputs[peer].slice(done, share).copy_to(slot[rank()] + static_cast<size_t>(peer) * share);
      }
    }
    step(call);
    take(done, share, slot, static_cast<size_t>(rank()) * share);
    done += share;
  } while (done < longest);
}

void Team::reduce_scatter(Call& call, std::span<const Bytes> inputs, const Bytes& output,
                          const Reduction& reduction) {
  deal(call, inputs, longest_of(inputs), [&](size_t done, size_t length, Slots slot, size_t mine) {
    output.slice(done, length).each([&](std::byte* data, size_t at, size_t n) {
      reduce_into(data, inputs[rank()].slice(done + at, n), slot, mine + at, reduction);
    });
  });
}

void Team::all_to_all(Call& call, std::span<const Bytes> inputs, std::span<const Bytes> outputs,
                      const Traffic& traffic) {
  const Copy how = copy_for(traffic.longest * outputs.size());
  deal(call, inputs, traffic.longest, [&](size_t done, size_t length, Slots slot, size_t mine) {
    outputs[rank()].slice(done, length).copy_from(inputs[rank()].slice(done, length), how);
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank()) {
        outputs[peer].slice(done, length).copy_from(slot[peer] + mine, how);
      }
    }
  });
}

}  // namespace lockstep::shm
