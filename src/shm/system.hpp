// Linux plumbing: descriptors, errno, and surviving fork().
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

namespace lockstep::shm {

[[noreturn]] void throw_errno(const std::string& action);

/// A number that no other process is likely to draw.
uint64_t random_id();

extern unsigned forks_above;
/// Differs between a process and each of its forked descendants. Costs one load.
inline unsigned fork_depth() { return forks_above; }

/// Like make_shared, but a forked child never destroys the object: the threads, locks and
/// mappings that its destructor would touch exist only in the parent.
template <typename T, typename... Args>
std::shared_ptr<T> make_process_local(Args&&... args) {
  return std::shared_ptr<T>(new T(std::forward<Args>(args)...), [born = fork_depth()](T* object) {
    if (born == fork_depth()) {
      delete object;
    }
  });
}

/// An owned file descriptor. Forked children lose it, so they keep nothing of ours alive.
class Descriptor {
 public:
  /// Takes the result of a system call, and throws if that was -1.
  Descriptor(int fd, const std::string& action);
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }

 private:
  int fd_ = -1;
};

}  // namespace lockstep::shm
