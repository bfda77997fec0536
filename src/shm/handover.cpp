#include "shm/handover.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>

namespace lockstep::shm {
namespace {

Descriptor open_socket() {
  return {socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "open a Unix socket"};
}

/// Calls bind or connect.
int at_address(decltype(&connect) call, const Descriptor& socket, const std::string& name) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const size_t length = name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length));
}

std::string name_in(const std::string& address) { return address.substr(address.find('@') + 1); }

bool same_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

bool readable(const Descriptor& socket, std::chrono::milliseconds patience) {
  pollfd request{.fd = socket.get(), .events = POLLIN, .revents = 0};
  return poll(&request, 1, static_cast<int>(patience.count())) > 0;
}

/// One byte with room for one descriptor.
struct Parcel {
  Parcel() {
    header.msg_iov = &vector;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  char byte = 0;
  iovec vector{.iov_base = &byte, .iov_len = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

// Anyone can list the sockets' names, so an address is a password, '@', and the name.
Giver::Giver()
    : address_(std::to_string(random_id()) + "@lockstep-" + std::to_string(random_id())),
      socket_(open_socket()) {
  if (at_address(bind, socket_, name_in(address_)) != 0 || listen(socket_.get(), SOMAXCONN) != 0) {
    throw_errno("listen on a Unix socket");
  }
}

bool Giver::give(const Descriptor& file, std::chrono::milliseconds patience) const {
  if (!readable(socket_, patience)) {
    return false;
  }
  const Descriptor peer(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept a rank");
  std::string said(address_.size() + 1, '\0');
  said.resize(std::max<ssize_t>(0, recv(peer.get(), said.data(), said.size(), MSG_DONTWAIT)));
  if (!same_user(peer) || said != address_) {
    return false;
  }
  Parcel parcel;
  auto* control = reinterpret_cast<cmsghdr*>(parcel.control.data());
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  control->cmsg_len = CMSG_LEN(sizeof(int));
  const int fd = file.get();
  std::memcpy(CMSG_DATA(control), &fd, sizeof fd);
  return sendmsg(peer.get(), &parcel.header, MSG_NOSIGNAL) == 1;
}

std::optional<Taker> Taker::connect(const std::string& address) {
  Descriptor socket = open_socket();
  if (at_address(::connect, socket, name_in(address)) != 0 || !same_user(socket) ||
      send(socket.get(), address.data(), address.size(), MSG_NOSIGNAL) != std::ssize(address)) {
    return std::nullopt;
  }
  return Taker(std::move(socket));
}

std::optional<Descriptor> Taker::take(std::chrono::milliseconds patience) const {
  if (!readable(socket_, patience)) {
    return std::nullopt;
  }
  Parcel parcel;
  const bool received = recvmsg(socket_.get(), &parcel.header, MSG_CMSG_CLOEXEC) == 1;
  const cmsghdr* control = received ? CMSG_FIRSTHDR(&parcel.header) : nullptr;
  if (control == nullptr) {
    throw std::runtime_error(
        "lockstep could not receive this host's shared memory: the host's first rank has exited, "
        "or this process has too many open files");
  }
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(control), sizeof fd);
  return Descriptor(fd, "receive shared memory");
}

}  // namespace lockstep::shm
