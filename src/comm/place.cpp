#include "comm/place.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <stdexcept>

#include "watch/hash.hpp"
#include "watch/settings.hpp"
#include "watch/text.hpp"

namespace lockstep::comm {
namespace {

using watch::concat;

struct Launcher {
  const char* name;
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

// Innermost first: torchrun may run under mpirun, and either of them under srun.
constexpr std::array<Launcher, 4> kLaunchers{{
    {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
    {"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    {"srun", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", ""},
}};
constexpr const Launcher* kTorchrun = kLaunchers.data();
constexpr const Launcher* kMpich = &kLaunchers[2];
constexpr const Launcher* kSlurm = &kLaunchers[3];

[[noreturn]] void refuse(const auto&... parts) { throw std::invalid_argument(concat(parts...)); }

[[noreturn]] void refuse_missing(const std::string& name, const std::string& because) {
  refuse(because, " is set, but ", name,
         " is not. Set it, or start the job with `lockstep run`, torchrun, srun or mpirun.");
}

/// Of a list in SLURM's notation, such as "gpu[07-09,12],login1".
std::string first_host(const std::string& list) {
  std::string host;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    host += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return host;
}

class Reader {
 public:
  explicit Reader(const Environment& environment) : environment_(environment) {}

  Place place() {
    launcher_ = std::ranges::find_if(kLaunchers, [&](const Launcher& l) { return has(l.rank); });
    if (launcher_ == kLaunchers.end()) {
      refuse_strays();
      return {};
    }
    const char* size_name = size_variable(*launcher_);
    // A batch script has SLURM_PROCID too, although nothing has started the other tasks.
    if (launcher_ == kSlurm && get("ENVIRONMENT") == "BATCH" && !has("SLURM_STEP_ID") &&
        !has("SLURM_STEPID")) {
      if (several(size_name)) {
        refuse(size_name, " is ", get(size_name),
               ", but this process was started by the batch script itself. Put `srun` before the "
               "command.");
      }
      return {};
    }
    Place place{number(launcher_->rank), number(size_name), optional(launcher_->local_rank),
                optional(launcher_->local_size)};
    if (place.rank >= place.size) {
      refuse(launcher_->rank, " is ", place.rank, ", but has to be below ", size_name,
             ", which is ", place.size, '.');
    }
    if (optional("WORLD_SIZE").value_or(place.size) != place.size) {
      refuse("WORLD_SIZE is ", get("WORLD_SIZE"), ", but ", launcher_->name, " started ",
             place.size, " ranks.");
    }
    if (place.size == 1 && !has("MASTER_PORT")) {
      return {};
    }
    if (launcher_ == kMpich && !place.local_rank) {  // srun --mpi=pmi2
      place.local_rank = optional("SLURM_LOCALID");
    }
    if (launcher_ != kTorchrun && !place.local_size && get("SLURM_STEP_NUM_NODES") == "1") {
      place.local_size = place.size;
    }
    place.address = address(place.local_size == place.size);
    place.port = port();
    place.served = get("TORCHELASTIC_USE_AGENT_STORE") == "True" &&
                   optional("LOCKSTEP_STORE_PORT").value_or(place.port) == place.port;
    return place;
  }

 private:
  std::string get(const char* name) const {
    const auto found = environment_.find(name);
    return found == environment_.end() ? "" : watch::trimmed(found->second);
  }
  bool has(const char* name) const { return !get(name).empty(); }
  bool several(const char* name) const { return has(name) && get(name) != "1"; }

  const char* size_variable(const Launcher& launcher) const {
    constexpr const char* kStep = "SLURM_STEP_NUM_TASKS";
    return &launcher == kSlurm && has(kStep) ? kStep : launcher.size;
  }

  int number(const char* name) const {
    const std::string text = get(name);
    if (text.empty()) {
      refuse_missing(name, launcher_->rank);
    }
    int value = -1;
    if (std::from_chars(text.data(), text.data() + text.size(), value).ptr !=
            text.data() + text.size() ||
        value < 0) {
      refuse(name, " has to be a whole number, not '", watch::printable(text), "'.");
    }
    return value;
  }
  std::optional<int> optional(const char* name) const {
    return has(name) ? std::optional(number(name)) : std::nullopt;
  }

  void refuse_strays() const {
    for (const Launcher& launcher : kLaunchers) {
      if (several(size_variable(launcher))) {
        refuse_missing(launcher.rank, size_variable(launcher));
      }
      if (has(launcher.local_rank)) {
        refuse_missing(launcher.rank, launcher.local_rank);
      }
    }
    for (const char* name : {"MASTER_ADDR", "MASTER_PORT"}) {
      if (has(name)) {
        refuse_missing(kTorchrun->rank, name);
      }
    }
  }

  /// Under mpirun the step, if there is one, is that of MPI's own daemons.
  bool step_is_ours() const { return !has(launcher_->local_size); }

  std::string address(bool one_host) const {
    if (has("MASTER_ADDR")) {
      return get("MASTER_ADDR");
    }
    if (launcher_ == kTorchrun) {
      refuse_missing("MASTER_ADDR", launcher_->rank);
    }
    if (one_host) {
      return kLoopback;
    }
    for (const char* list :
         {step_is_ours() ? "SLURM_STEP_NODELIST" : "", "SLURM_JOB_NODELIST", "SLURM_NODELIST"}) {
      if (has(list)) {
        return first_host(get(list));
      }
    }
    refuse(launcher_->name, " does not say where rank 0 runs. Set MASTER_ADDR to it on all ranks.");
  }

  int port() const {
    if (has("MASTER_PORT") || launcher_ == kTorchrun) {
      const int port = number("MASTER_PORT");
      if (port < 1 || port > 65535) {
        refuse("MASTER_PORT has to be between 1 and 65535, not ", port, '.');
      }
      return port;
    }
    // All ranks derive the same port from whatever names the job, below the ephemeral range.
    watch::Hash job(get("SLURM_JOB_ID"), get("PMIX_NAMESPACE"),
                    step_is_ours() ? get("SLURM_STEP_ID") : "");
    if (has("PMI_FD") && get("MPI_LOCALNRANKS") == get("PMI_SIZE")) {
      // MPICH names no job, but on one host all ranks hold a socket to the same proxy.
      ucred proxy{};
      socklen_t size = sizeof proxy;
      getsockopt(number("PMI_FD"), SOL_SOCKET, SO_PEERCRED, &proxy, &size);
      job.add(proxy.pid);
    }
    return static_cast<int>(15000 + job.value() % 14000);
  }

  const Environment& environment_;
  const Launcher* launcher_ = nullptr;
};

}  // namespace

Environment own_environment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const size_t equals = text.find('=');
    environment.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  return environment;
}

Place discover(const Environment& environment) { return Reader(environment).place(); }

std::vector<std::string> rank_variables() {
  std::vector<std::string> names(kLaunchers.size());
  std::ranges::transform(kLaunchers, names.begin(), &Launcher::rank);
  return names;
}

}  // namespace lockstep::comm
