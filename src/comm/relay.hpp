// Collectives of a group that spans hosts. Each has three legs: to the host's leader through shared
// memory, among the leaders over the bridge, and back through shared memory. No result is written
// before the signatures of all hosts have been compared.
#pragma once

#include "comm/bridge.hpp"
#include "shm/team.hpp"

namespace lockstep::comm {

class Relay final : public shm::Collectives {
 public:
  /// `circle` has to outlive the relay.
  explicit Relay(const Circle& circle);

  void barrier(Call& call) override;
  void broadcast(Call& call, const Bytes& data, int root) override;
  void all_reduce(Call& call, const Bytes& input, const Bytes& output,
                  const shm::Reduction& reduction) override;
  void reduce_scatter(Call& call, std::span<const Bytes> inputs, const Bytes& output,
                      const shm::Reduction& reduction) override;
  void all_gather(Call& call, const Bytes& input, std::span<const Bytes> outputs) override;
  void all_to_all(Call& call, std::span<const Bytes> inputs, std::span<const Bytes> outputs,
                  const shm::Traffic& traffic) override;

 private:
  bool leads() const { return team_.rank() == 0; }
  const std::vector<int>& mates() const { return circle_.hosts[circle_.host]; }

  /// The leader gets every mate's `own`, whose sizes these are, laid out in `space`.
  std::vector<Bytes> collect(Call& call, const Bytes& own, const std::vector<size_t>& sizes,
                             Scratch& space);
  /// Each mate gets its entry of the leader's `parts`, which on the others only give the sizes.
  void hand_out(Call& call, const std::vector<Bytes>& parts, const Bytes& own);
  /// The host's share of a reduction, in one piece on the leader.
  std::byte* reduce_here(Call& call, const Bytes& input, const shm::Reduction& reduction);

  const Circle& circle_;
  shm::Team team_;
  Bridge bridge_;
  Scratch sum_;
};

}  // namespace lockstep::comm
