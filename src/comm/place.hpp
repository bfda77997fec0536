// A process's place in its job, from the variables that launchers set.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::comm {

inline constexpr const char* kLoopback = "127.0.0.1";

/// The defaults are those of a lone process.
struct Place {
  int rank = 0;
  int size = 1;
  std::optional<int> local_rank = 0;
  std::optional<int> local_size = 1;
  std::string address = kLoopback;  // of the store
  int port = 0;                     // zero if no store is needed
  bool served = false;              // the launcher holds the store, so rank 0 need not
};

using Environment = std::map<std::string, std::string>;

Environment own_environment();
/// Throws std::invalid_argument, naming the variable, for an environment that is half set.
Place discover(const Environment& environment);
/// The variables that hold the rank, innermost launcher first.
std::vector<std::string> rank_variables();

}  // namespace lockstep::comm
