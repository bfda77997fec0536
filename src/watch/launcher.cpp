#include "watch/launcher.hpp"

#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "watch/settings.hpp"
#include "watch/text.hpp"

namespace lockstep::watch::launcher {
namespace {

constexpr const char* kRoll = "LOCKSTEP_ROLL";
constexpr const char* kLastError = "LOCKSTEP_LAST_ERROR";
constexpr const char* kTrace = "LOCKSTEP_TRACE";

/// The variable holds "NAME /proc/PID/fd/N". Empty if the file's keeper is gone, or on another
/// host.
std::string path_in(const char* variable) {
  const std::string text = setting(variable);
  const std::string name = text.substr(0, text.find(' '));
  const std::string path = text.substr(text.find(' ') + 1);
  std::error_code ignored;
  return std::filesystem::read_symlink(path, ignored).filename() == name + " (deleted)" ? path : "";
}

const char* name_of(Fault fault) {
  switch (fault) {
    case Fault::mismatch: return "MismatchError";
    case Fault::deadlock: return "DeadlockError";
    case Fault::peer_lost: return "PeerLostError";
    case Fault::divergence: return "DivergenceError";
    default: return "Error";
  }
}

}  // namespace

bool note_use() {
  std::error_code ignored;
  std::filesystem::resize_file(path_in(kRoll), 1, ignored);
  return !setting(kRoll).empty();
}

// Threads that raise at once write the same bytes. A zero ends them, so none has to truncate.
void note_error(const Failure& failure) {
  if (failure.fault != Fault::closed) {
    std::fstream(path_in(kLastError)) << concat(name_of(failure.fault), ": ", failure.report, '\0');
  }
}

void forget_error() { std::fstream(path_in(kLastError)) << '\0'; }

bool will_print(std::string_view report) {
  const std::string path = path_in(kLastError);
  std::string noted;
  std::getline(std::ifstream(path), noted, '\0');
  return path.starts_with(concat("/proc/", getppid(), '/')) && noted.ends_with(report);
}

std::string trace_file() { return path_in(kTrace); }

}  // namespace lockstep::watch::launcher
