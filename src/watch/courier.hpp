// How the watch reaches ranks on other hosts.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "watch/status.hpp"

namespace lockstep::watch {

struct Message {
  enum class Kind : uint8_t { question, answer, failure, goodbye };

  Kind kind = Kind::question;
  std::vector<Status> statuses{};  // an answer: of every rank on the host. A goodbye: its own.
  Failure failure{};

  static auto fields(auto& s) { return std::tie(s.kind, s.statuses, s.failure); }
};

/// Whoever implements this hands arriving messages to Watch::deliver.
class Courier {
 public:
  enum class Link : uint8_t { idle, busy, broken };

  Courier() = default;
  Courier(const Courier&) = delete;
  Courier& operator=(const Courier&) = delete;
  virtual ~Courier() = default;

  // These neither wait nor throw.
  virtual void send(int rank, const Message& message) = 0;
  /// To every rank on another host.
  virtual void announce(const Message& message) = 0;

  virtual Link link(int rank) const = 0;
  /// Called on every beat of the watch: lets threads that wait on the network come up for air.
  virtual void tick() = 0;
};

}  // namespace lockstep::watch
