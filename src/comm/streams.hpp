// A device's streams and events. The CPU has none, and there all of this does nothing.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <memory>
#include <optional>

namespace lockstep::comm {

/// c10::OptionalStreamGuard takes one of these.
using MaybeStream = std::optional<c10::Stream>;

inline int device_count(c10::DeviceType type) {
  return c10::impl::VirtualGuardImpl(type).deviceCount();
}

inline MaybeStream current_stream(c10::Device device) {
  return device.is_cpu() ? MaybeStream()
                         : c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

inline MaybeStream side_stream(c10::Device device) {
  return device.is_cpu()
             ? MaybeStream()
             : c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, true);
}

/// The point that a stream's queue has reached when this is made.
class Marker {
 public:
  explicit Marker(const MaybeStream& stream = {}) {
    if (stream) {
      // Destroyed under another device, an event would leave a context on that one.
      event_.reset(new c10::Event(stream->device_type()), [device = stream->device()](auto* event) {
        const c10::DeviceGuard on_device(device);
        delete event;
      });
      event_->record(*stream);
    }
  }

  /// Whether the device has got there. Never waits.
  bool passed() const { return !event_ || event_->query(); }
  /// What is queued on `stream` from now on comes after that point.
  void hold_up(const MaybeStream& stream) const {
    if (event_ && stream) {
      event_->block(*stream);
    }
  }

 private:
  std::shared_ptr<c10::Event> event_;
};

}  // namespace lockstep::comm
