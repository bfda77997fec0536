// The few primitives, on plain bytes, that every collective is made of.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "shm/bytes.hpp"
#include "shm/kernels.hpp"

namespace lockstep::shm {

/// One collective call, as its transport sees it.
class Call {
 public:
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  /// Equal on all ranks that make the same call. Compared before any data is used.
  uint64_t signature() const { return signature_; }

  /// Called every kTick while these ranks of the job hold the call up. Throws to end the wait.
  virtual void waiting_for(std::span<const int> ranks) = 0;
  /// Another rank's signature differs. Throws.
  [[noreturn]] virtual void mismatched() = 0;
  /// The connection to one of these ranks has failed. Throws.
  [[noreturn]] virtual void disconnected(std::span<const int> ranks) = 0;

 protected:
  explicit Call(uint64_t signature) : signature_(signature) {}
  ~Call() = default;

 private:
  uint64_t signature_;
};

/// The sizes of an all-to-all, which every rank knows.
struct Traffic {
  std::function<size_t(int from, int to)> bytes;
  size_t longest;
};

/// Lists hold one entry per rank. No rank returns before all have arrived with equal signatures.
/// An output may be the very same memory as the input that it replaces.
class Collectives {
 public:
  Collectives(const Collectives&) = delete;
  Collectives& operator=(const Collectives&) = delete;
  virtual ~Collectives() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  virtual void barrier(Call& call) = 0;
  virtual void broadcast(Call& call, const Bytes& data, int root) = 0;
  /// `output` may be discarded. Every rank that keeps it gets the same bits.
  virtual void all_reduce(Call& call, const Bytes& input, const Bytes& output,
                          const Reduction& reduction) = 0;
  virtual void reduce_scatter(Call& call, std::span<const Bytes> inputs, const Bytes& output,
                              const Reduction& reduction) = 0;
  /// The ranks' inputs may differ in size.
  virtual void all_gather(Call& call, const Bytes& input, std::span<const Bytes> outputs) = 0;
  virtual void all_to_all(Call& call, std::span<const Bytes> inputs, std::span<const Bytes> outputs,
                          const Traffic& traffic) = 0;

 protected:
  Collectives(int rank, int size) : rank_(rank), size_(size) {}

 private:
  int rank_;
  int size_;
};

}  // namespace lockstep::shm
