// A backend, such as NCCL, that carries a group's tensors of one device type.
//
// Such a backend hangs or corrupts data when ranks disagree, and needs one order for all its calls.
// So each call is first announced on the host, on a channel that gives it that order.
#pragma once

#include <functional>
#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/channel.hpp"

namespace lockstep::comm {

class DeviceEngine {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using Start = std::function<WorkPtr(c10d::Backend&)>;

  DeviceEngine(const Circle& circle, c10::intrusive_ptr<c10d::Backend> backend,
               c10::DeviceType device);

  c10::DeviceType device() const { return device_; }
  Channel& channel() const { return *channel_; }

  /// Waits until all ranks have announced the call, by `announce` or else by a barrier, and starts
  /// it. With `finish`, what the caller does next comes after the call.
  WorkPtr run(const Signature& signature, Timeout timeout, const Start& start, bool finish,
              const Body& announce = {});

 private:
  void await(const WorkPtr& work, Wait& wait) const;

  c10::intrusive_ptr<c10d::Backend> backend_;
  c10::DeviceType device_;
  std::shared_ptr<Channel> channel_;
};

}  // namespace lockstep::comm
