#include "shm/segment.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

namespace lockstep::shm {

void Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

Segment Segment::create() {
  return Segment(Descriptor(memfd_create(kName, MFD_CLOEXEC), "create shared memory"));
}

void Segment::resize(size_t bytes) const {
  if (ftruncate(file_.get(), static_cast<off_t>(bytes)) != 0) {
    throw_errno("grow shared memory to " + std::to_string(bytes) + " bytes");
  }
}

void Segment::commit(size_t offset, size_t bytes) const {
  while (fallocate(file_.get(), 0, static_cast<off_t>(offset), static_cast<off_t>(bytes)) != 0) {
    if (errno != EINTR) {
      throw_errno("allocate " + std::to_string(bytes) + " bytes of shared memory");
    }
  }
}

void Segment::release(size_t offset, size_t bytes) const {
  fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(bytes));
}

Mapping Segment::map(size_t offset, size_t bytes) const {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(),
                    static_cast<off_t>(offset));
  if (data == MAP_FAILED) {
    throw_errno("map " + std::to_string(bytes) + " bytes of shared memory");
  }
  madvise(data, bytes, MADV_DONTFORK);
  return Mapping(static_cast<std::byte*>(data), Unmap{bytes});
}

}  // namespace lockstep::shm
