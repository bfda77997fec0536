// A process group: the user's collectives, the user's sends and receives, and the rounds of wrapped
// models. Each has its own stream, so that none can pair with another.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>

#include "comm/channel.hpp"
#include "comm/device_engine.hpp"
#include "comm/messenger.hpp"

namespace lockstep::comm {

class Group {
 public:
  Group(std::string name, const Circle& circle, Timeout timeout)
      : name_(std::move(name)),
        timeout_(timeout),
        calls_(shm::make_process_local<Channel>(circle, watch::Role::collective)),
        rounds_(shm::make_process_local<Channel>(circle.derive(1), watch::Role::round)),
        messenger_(shm::make_process_local<Messenger>(circle.derive(2))) {}
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() {
    messenger_->close();
    try {
      drain_engines();                 // a call on a device has only begun when it returns
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): they are aborted, then
    }
    close_engines();
  }

  const std::string& name() const { return name_; }
  const Circle& circle() const { return calls_->circle(); }
  Timeout timeout() const { return timeout_; }
  void set_timeout(Timeout timeout) { timeout_ = timeout; }

  const std::shared_ptr<Channel>& calls() const { return calls_; }
  Channel& rounds() const { return *rounds_; }
  const std::shared_ptr<Messenger>& messenger() const { return messenger_; }

  /// Call before the group is used.
  void set_engine(EngineOffer offer) {
    const c10::DeviceType type = offer.type;
    TORCH_CHECK(!engines_.contains(type), "this group has an engine for ", c10::Device(type),
                " already");
    engines_[type] = shm::make_process_local<DeviceEngine>(
        circle().derive(3 + static_cast<uint64_t>(type)), std::move(offer));
  }
  /// Null if such tensors travel through the host's channels. The first call for an engine's type
  /// of device communicates.
  DeviceEngine* engine_for(c10::Device device) const {
    const auto found = engines_.find(device.type());
    return found != engines_.end() && found->second->carries(device, timeout_) ? found->second.get()
                                                                               : nullptr;
  }

  /// Numbers the models that are wrapped on this group, from 1.
  uint64_t next_model() { return ++models_; }

  /// Finishes the collectives that nobody has waited for. Their errors are printed, not thrown.
  void drain() {
    const watch::Watch& watch = circle().job->watch();
    const bool heard = watch.heard();
    try {
      calls_->drain();
      drain_engines();
    } catch (const std::exception&) {
      if (watch.healthy()) {  // then it was Ctrl-C
        throw;
      }
    }
    if (!heard && !calls_->idle()) {
      watch.tell_unheard();
    }
  }

  void close() {
    closed_ = true;
    calls_->close();
    rounds_->close();
    messenger_->close();
    close_engines();
  }
  bool closed() const { return closed_; }

 private:
  void drain_engines() {
    for (const auto& [type, engine] : engines_) {
      engine->drain();
    }
  }
  void close_engines() {
    for (const auto& [type, engine] : engines_) {
      engine->close();
    }
  }

  std::string name_;
  std::atomic<Timeout> timeout_;
  std::atomic<bool> closed_{false};
  std::atomic<uint64_t> models_{0};
  std::shared_ptr<Channel> calls_;
  std::shared_ptr<Channel> rounds_;
  std::shared_ptr<Messenger> messenger_;
  std::map<c10::DeviceType, std::shared_ptr<DeviceEngine>> engines_;
};

}  // namespace lockstep::comm
