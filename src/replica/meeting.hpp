// A replica's calls on its group's round channel, for one occasion: a round, wrapping, a
// comparison.
#pragma once

#include <string>
#include <vector>

#include "comm/group.hpp"
#include "comm/operations.hpp"
#include "watch/archive.hpp"
#include "watch/hash.hpp"
#include "watch/language.hpp"
#include "watch/text.hpp"

namespace lockstep::replica {

using comm::Wait;
using shm::Collectives;

class Meeting {
 public:
  /// Ranks meet only if `occasion` and `model` are equal. `title` is what reports call it.
  Meeting(comm::Group& group, watch::Word occasion, uint64_t model, std::string title)
      : group_(group),
        signature_{.operation = occasion, .title = std::move(title)},
        model_(model) {}

  comm::Group& group() const { return group_; }
  const comm::Circle& circle() const { return group_.circle(); }
  const watch::Signature& signature() const { return signature_; }
  int rank() const { return circle().me; }
  int size() const { return circle().size(); }

  void note_joined() { signature_.joined = true; }

  template <typename Body>
  void run(Body&& body) {
    signature_.detail = watch::Hash(model_, stage_++).value();
    group_.rounds().run(signature_, group_.timeout(), std::forward<Body>(body));
  }

  /// Every rank's value.
  template <typename T>
  std::vector<T> gather(const T& own) {
    std::vector<T> all;
    run([&](Collectives& ranks, Wait& call) {
      if constexpr (std::is_trivially_copyable_v<T>) {
        all = comm::ops::gather_values(ranks, call, std::vector{own});
      } else {
        for (const std::string& bytes :
             comm::ops::gather_strings(ranks, call, watch::encode(own))) {
          all.push_back(watch::decode<T>(bytes));
        }
      }
    });
    return all;
  }

  /// The report of a fault that all ranks have found together, with a line for each. They are still
  /// in step, so the group stays usable.
  std::string report(const std::string& headline, const std::string& own_line,
                     const std::string& advice) {
    std::vector<watch::Row> rows;
    for (const auto& said : gather(std::vector{own_line, watch::language().call_site()})) {
      rows.push_back({circle().global_rank(static_cast<int>(rows.size())),
                      watch::printable(said[0]), said[1]});
    }
    return watch::printable(headline) + watch::tabulate(rows) + '\n' + advice;
  }

 private:
  comm::Group& group_;
  watch::Signature signature_;
  uint64_t model_;
  uint64_t stage_ = 0;
};

/// Whether all ranks gave the same value for this field.
template <typename T, typename Field>
bool unanimous(const std::vector<T>& all, Field field) {
  return std::ranges::adjacent_find(all, std::ranges::not_equal_to(), field) == all.end();
}

}  // namespace lockstep::replica
