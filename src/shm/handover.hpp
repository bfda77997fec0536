// Passing a segment to another process of the same user, over an abstract Unix socket.
// Such a socket has no file, and can be reached only from the same host and network namespace.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "shm/system.hpp"

namespace lockstep::shm {

class Giver {
 public:
  Giver();

  /// Includes a password, so tell it only to those who are to take the segment.
  const std::string& address() const { return address_; }
  /// Sends `file` to one process that has connected. False if none came in time that is of this
  /// user and knows the password.
  bool give(const Descriptor& file, std::chrono::milliseconds patience) const;

 private:
  std::string address_;
  Descriptor socket_;
};

class Taker {
 public:
  /// Nothing if no process of this user listens there. Does not wait for the giver.
  static std::optional<Taker> connect(const std::string& address);

  /// Nothing if it did not come in time. Throws if the giver has gone.
  std::optional<Descriptor> take(std::chrono::milliseconds patience) const;

 private:
  explicit Taker(Descriptor socket) : socket_(std::move(socket)) {}

  Descriptor socket_;
};

}  // namespace lockstep::shm
