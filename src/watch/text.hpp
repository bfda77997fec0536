// Words for reports.
#pragma once

#include <sstream>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::watch {

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return std::move(text).str();
}

/// "rank 3", "ranks 0 and 1" or "ranks 0-5, 8 and 9".
std::string name_ranks(std::vector<int> ranks);

std::string capitalized(std::string text);

/// Spells out the characters that control a terminal, or break or reorder a line, so that a name
/// from a user's code stays text.
std::string printable(std::string_view text);

/// Something about one rank, and the place in the user's code that it belongs to.
struct Row {
  int rank;
  std::string what;
  std::string site;
};

/// Indented, aligned lines, each starting with a newline. Ranks with equal rows share a line.
std::string tabulate(const std::vector<Row>& rows);

}  // namespace lockstep::watch
