// Collectives among the ranks of one host.
//
// Each is a series of steps. In a step every rank fills its own slot, raises its flag, waits for
// all other flags, and reads the others' slots. Ranks alternate between two slots, and that is all
// the flow control needed: whoever has seen every flag of a step knows that nobody still reads the
// step before. Shared memory is therefore bounded, whatever the size of the data.
//
// Two ranks swap their two slots instead. Each then writes to the cache lines that it has just
// read, so a line crosses between the cores once in a step and not twice. For that, no algorithm
// reads its own slot after the step.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "shm/arena.hpp"
#include "shm/collectives.hpp"
#include "shm/doorbell.hpp"

namespace lockstep::shm {

/// Where the algorithms change. Tests shrink these to reach the boundaries.
struct Sizes {
  size_t small = size_t{4} << 10;    // a payload up to this needs no bulk slot
  size_t whole = size_t{8} << 10;    // up to this, every rank reduces all the data itself
  size_t slot = size_t{256} << 10;   // the most that a rank contributes to one step
  size_t cached = size_t{16} << 20;  // a larger result would not stay in the caches anyway

  static Sizes for_ranks(int ranks);
};

/// The ranks that share something on one host, and how they wait for each other.
struct Party {
  std::shared_ptr<Arena> arena;
  uint64_t key;
  std::vector<int> ranks;  // the members' ranks in the job
  int me;                  // this rank's index in `ranks`
  Patience patience;
};

class Team final : public Collectives {
 public:
  /// A payload up to this size shares a cache line with its flag and signature.
  static constexpr size_t kTiny = 48;

  /// Touches no shared memory until the first collective. One thread at a time may use a team.
  Team(const Party& party, Sizes sizes);

  void barrier(Call& call) override;
  void broadcast(Call& call, const Bytes& data, int root) override;
  void all_reduce(Call& call, const Bytes& input, const Bytes& output,
                  const Reduction& reduction) override;
  void reduce_scatter(Call& call, std::span<const Bytes> inputs, const Bytes& output,
                      const Reduction& reduction) override;
  void all_gather(Call& call, const Bytes& input, std::span<const Bytes> outputs) override;
  void all_to_all(Call& call, std::span<const Bytes> inputs, std::span<const Bytes> outputs,
                  const Traffic& traffic) override;

 private:
  struct Flag {
    std::atomic<uint64_t> step;
    uint64_t signature;
  };

  /// Every rank's slot for one step.
  struct Slots {
    std::byte* first;
    ptrdiff_t stride;
    std::byte* operator[](int rank) const { return first + rank * stride; }
  };

  /// The coming step's, of the slots of this size that begin at `offset`.
  Slots row(size_t offset, size_t bytes) const;
  /// The slots of the coming step, which hold at least `bytes` each.
  Slots slots(size_t bytes);
  /// Takes the step: afterwards the other ranks' slots can be read, until the next one is taken.
  void step(Call& call);
  void prepare(bool bulk);
  /// How to write a result of this size.
  Copy copy_for(size_t bytes) const {
    return bytes > sizes_.cached ? Copy::past_caches : Copy::cached;
  }

  void all_reduce_whole(Call& call, const Bytes& input, const Bytes& output,
                        const Reduction& reduction);
  void all_reduce_sliced(Call& call, const Bytes& input, const Bytes& output,
                         const Reduction& reduction);
  /// Reduces `own` with what the others left at `offset` of their slots.
  void reduce_into(std::byte* target, const Bytes& own, Slots from, size_t offset,
                   const Reduction& reduction);
  /// Sends input i to rank i, and calls `take(done, length, slots, offset)` after each step.
  template <typename Take>
  void deal(Call& call, std::span<const Bytes> inputs, size_t longest, Take take);

  std::vector<int> ranks_;
  Patience patience_;
  Sizes sizes_;
  size_t lane_bytes_;   // a flag and its small slot
  size_t bulk_offset_;  // where the bulk slots begin
  size_t share_;        // the part of a bulk slot that is meant for one rank
  Region region_;
  std::byte* memory_ = nullptr;
  bool has_bulk_ = false;
  uint64_t step_ = 1;
  std::vector<const std::byte*> sources_;
};

}  // namespace lockstep::shm
