#include "watch/threads.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>

#include <filesystem>
#include <fstream>

#include "watch/text.hpp"

namespace lockstep::watch::threads {
namespace {

constexpr const char* kTasks = "/proc/self/task/";

}  // namespace

std::vector<pid_t> all() {
  std::vector<pid_t> ids;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(kTasks, error); entry != end(entry);
       entry.increment(error)) {
    ids.push_back(std::stoi(entry->path().filename()));
  }
  return error ? std::vector<pid_t>() : ids;
}

std::string name(pid_t thread) {
  std::string text;
  std::getline(std::ifstream(concat(kTasks, thread, "/comm")), text);
  return text;
}

// The file holds the system call's number and arguments, or else "running": proc_pid_syscall(5).
std::optional<uintptr_t> parked_on(pid_t thread) {
  std::ifstream file(concat(kTasks, thread, "/syscall"));
  int64_t call = 0;
  uintptr_t address = 0;
  uint64_t operation = 0;
  uint64_t value = 0;
  uintptr_t timeout = 0;
  if (!(file >> call >> std::hex >> address >> operation >> value >> timeout) ||
      call != SYS_futex || timeout != 0) {
    return std::nullopt;
  }
  const int command = static_cast<int>(operation) & FUTEX_CMD_MASK;
  if (command != FUTEX_WAIT && command != FUTEX_WAIT_BITSET) {
    return std::nullopt;
  }
  // Other processes can wake a futex that is not private. That of a join holds the thread's id,
  // and that of a lock at most 2.
  const auto joined = static_cast<pid_t>(value);
  const bool own = (operation & FUTEX_PRIVATE_FLAG) != 0 || (joined > 2 && !name(joined).empty());
  return own ? std::optional(address) : std::nullopt;
}

}  // namespace lockstep::watch::threads
