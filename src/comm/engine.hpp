// Bytes between hosts, carried by the send and receive of a PyTorch backend.
//
// Lockstep does not use the backend's collectives: once started they cannot be interrupted, and
// they abort the process when ranks disagree on a size.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace lockstep::comm {

/// One send or receive. Destroying it while it is pending severs the engine, because nothing else
/// stops the backend from using the memory.
class Request {
 public:
  enum class State : uint8_t { pending, done, broken };

  Request() = default;
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  virtual ~Request() = default;

  /// Blocks until the request has ended, or until the engine's next tick.
  virtual State await() = 0;
  /// Of a finished receive.
  virtual int source() const = 0;
};

/// Ranks are the job's. Between two ranks, messages with one tag arrive in order. A message may be
/// shorter than its receive, but not longer, and never empty.
class Engine {
 public:
  static constexpr int kAnySource = -1;
  /// Tags below this are the job's own, and `tag_for` gives none of them.
  static constexpr int kReservedTags = 1024;
  static int tag_for(uint64_t hash) { return static_cast<int>(hash >> 34) + kReservedTags; }

  Engine() = default;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  virtual ~Engine() = default;

  virtual std::unique_ptr<Request> send(int rank, int tag, std::span<const std::byte> data) = 0;
  virtual std::unique_ptr<Request> receive(int rank, int tag, std::span<std::byte> data) = 0;

  /// Wakes the threads that have been in Request::await for a while.
  virtual void tick() = 0;
  /// Closes every connection, for good.
  virtual void sever() = 0;
};

/// Connects all ranks of a job. `prefix` keeps this engine's keys in the store apart.
std::unique_ptr<Engine> connect_gloo(c10d::Store& store, const std::string& prefix, int rank,
                                     int size, std::chrono::milliseconds timeout);

/// PyTorch's backend as it is.
c10::intrusive_ptr<c10d::Backend> make_gloo(c10d::Store& store, const std::string& prefix, int rank,
                                            int size, std::chrono::milliseconds timeout);

}  // namespace lockstep::comm
