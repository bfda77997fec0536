// Between hosts, and on an engine, gradients leave in buckets while backward is still running.
//
// The ranks agree on a plan at the close of a round: the parameters whose gradient came exactly
// once on all of them, in the order of their coming. Buckets leave in that order, from a copy, on a
// channel of their own. They are only ever a head start: the close decides which of the copies were
// final on all ranks, and averages every other gradient as it would without them. So a backward
// that fails needs no cleaning up. Its buckets pair with the others' as usual, and are found stale.
//
// An engine has one channel for everything. There, buckets that only some ranks have sent before
// another call are void, and are sent again. A call inside backward, as with SyncBatchNorm, has the
// remaining buckets sent as they are. It would come in every pass, so no more buckets leave early.
#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "replica/gradients.hpp"

namespace lockstep::replica {

/// Cuts `indices` into runs of one dtype, each of at most `caps[i]` bytes unless it has just one
/// gradient. The last cap holds for the rest. A sparse gradient is a run of its own.
std::vector<std::vector<size_t>> cut_buckets(const Parameters& parameters,
                                             const std::vector<Claim>& claims,
                                             const std::vector<size_t>& indices,
                                             const std::vector<size_t>& caps);

class EarlyBuckets {
 public:
  /// `model` is its name in reports. Without an engine, buckets get a channel of their own.
  EarlyBuckets(std::vector<size_t> caps, std::string model, comm::DeviceEngine* engine)
      : caps_(std::move(caps)), model_(std::move(model)), engine_(engine) {}

  /// Has the engine call `give_way`, by way of this function, ahead of any other call.
  void become_sender(comm::DeviceEngine::SendRest send_rest);
  bool give_way();

  /// A backward pass has opened a round.
  void begin();
  /// Sends the buckets that this gradient completes. Never waits.
  void on_gradient(const Parameter& parameter);

  /// Makes void buckets unsent. Call before any of what follows.
  void take_back_void();
  /// How many buckets have left since the last close.
  size_t sent() const { return sent_; }
  /// Sets the claim's `stale` and `irregular`.
  void annotate(const Parameter& parameter, Claim& claim) const;

  /// Sends buckets until `count` have left, as on some other rank, and waits for them. Gradients
  /// that they have averaged are delivered, scaled by `factor`, and removed from `indices`.
  /// Returns their size in bytes.
  size_t collect(size_t count, const Parameters& parameters, const std::vector<Claim>& claims,
                 std::vector<size_t>& indices, double factor);

  /// Prepares for the next round, with a new plan if this one called for it.
  void plan(Meeting& meeting, const Parameters& parameters, const std::vector<Claim>& claims,
            bool changed);

 private:
  /// Tells whether a gradient is still the one that was copied.
  struct Stamp {
    uint64_t arrivals = 0;
    const void* tensor = nullptr;
    int64_t version = 0;
    bool operator==(const Stamp&) const = default;
  };
  struct Slot {
    std::shared_ptr<Parameter> parameter;
    Claim::Flag layout;
    size_t bucket;
    at::Tensor place;  // in the bucket's memory
    std::optional<Stamp> copied{};
  };
  /// What becomes of a bucket on an engine.
  struct Fate {
    comm::Flight flight;
    std::atomic<bool> is_void{false};
  };
  struct Bucket {
    at::Tensor memory;
    std::vector<Slot*> slots;
    size_t missing = 0;
    std::shared_ptr<comm::Ticket> ticket{};
    std::shared_ptr<Fate> fate{};

    bool is_void() const { return fate && fate->is_void; }
  };
  struct Arrival {
    size_t position;
    size_t count = 0;
  };

  static Stamp stamp(const Parameter& parameter);
  bool fits(const Slot& slot, const at::Tensor& gradient) const;
  c10::Device device() const { return engine_ != nullptr ? engine_->device() : c10::kCPU; }
  comm::Channel& channel() const { return engine_ != nullptr ? engine_->channel() : *channel_; }
  void fill(const Bucket& bucket) const;
  comm::Body body_for(Bucket& bucket, const watch::Signature& signature) const;
  void send_next();
  void build(Meeting& meeting, const Parameters& parameters, const std::vector<Claim>& claims);

  std::vector<size_t> caps_;
  std::string model_;
  comm::DeviceEngine* engine_;
  std::shared_ptr<comm::DeviceEngine::SendRest> send_rest_;
  bool begun_ = false;
  bool crowded_ = false;
  std::vector<bool> regular_;  // by parameter: the set that the plan was made from
  uint64_t age_ = 0;           // rounds since that set was last reviewed

  std::shared_ptr<comm::Channel> channel_;
  comm::Timeout timeout_{};
  comm::MaybeStream side_;
  std::unordered_map<const Parameter*, Slot> slots_;
  std::vector<Bucket> buckets_;
  std::unordered_map<const Parameter*, Arrival> arrivals_;
  std::vector<comm::MaybeStream> streams_;  // on which the gradients have come
  size_t sent_ = 0;
};

}  // namespace lockstep::replica
