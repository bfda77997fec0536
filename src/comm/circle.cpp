#include "comm/circle.hpp"

#include <map>

#include "watch/hash.hpp"

namespace lockstep::comm {

Circle::Circle(std::shared_ptr<Job> owner, uint64_t key, std::string title,
               std::vector<int> members)
    : job(std::move(owner)), key(key), title(std::move(title)), ranks(std::move(members)) {
  std::map<int, int> numbers;
  for (int member = 0; member < size(); ++member) {
    const int job_host = job->watch().members()[ranks[member]].host;
    const int number = numbers.emplace(job_host, numbers.size()).first->second;
    hosts.resize(numbers.size());
    hosts[number].push_back(member);
    if (ranks[member] == job->watch().rank()) {
      me = member;
      host = number;
    }
  }
}

Circle Circle::derive(uint64_t purpose) const {
  Circle other = *this;
  other.key = watch::Hash(key, purpose).value();
  return other;
}

shm::Party Circle::party() const {
  shm::Party party{job->arena(), key, {}, 0, job->patience()};
  for (const int member : hosts[host]) {
    party.me = member == me ? static_cast<int>(party.ranks.size()) : party.me;
    party.ranks.push_back(ranks[member]);
  }
  return party;
}

}  // namespace lockstep::comm
