// Carries the watch's messages between hosts. It has an engine of its own, so that a question is
// answered even while a large tensor fills the other one.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "comm/engine.hpp"
#include "comm/helpers.hpp"
#include "watch/courier.hpp"

namespace lockstep::comm {

class Gossip final : public watch::Courier {
 public:
  using Deliver = std::function<void(int from, watch::Message)>;

  Gossip(std::unique_ptr<Engine> own, Engine& data, const std::vector<watch::Member>& members,
         int host);

  void listen(Deliver deliver);
  void send(int rank, const watch::Message& message) override;
  void announce(const watch::Message& message) override;
  Link link(int rank) const override;
  void tick() override;

  /// Returns when these ranks have all that was sent to them on the data engine, or soon anyway.
  /// Gloo resets a connection when it closes, which would discard the bytes still under way.
  void flush(const std::vector<int>& ranks);
  /// Gives messages a moment to leave, then stops. Needs ticks until it returns.
  void stop();

 private:
  struct Peer {
    std::atomic<int> sending{0};
    std::atomic<bool> broken{false};
  };

  void post(const std::vector<int>& ranks, std::string bytes);
  void confirm_flush(int rank);
  Request::State finish(Request& request) const;

  std::unique_ptr<Engine> own_;
  Engine& data_;
  size_t longest_message_;
  std::vector<Peer> peers_;
  std::vector<int> remote_ranks_;
  std::atomic<bool> stopping_{false};
  Helpers senders_;
  Helpers listener_;
};

}  // namespace lockstep::comm
