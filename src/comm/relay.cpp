#include "comm/relay.hpp"

#include <numeric>

namespace lockstep::comm {
namespace {

/// Reductions go in chunks of this size, which bounds a leader's memory.
constexpr size_t kChunk = size_t{8} << 20;

/// Consecutive pieces of these sizes. Without `space` they are only sizes.
std::vector<Bytes> lay_out(const std::vector<size_t>& sizes, Scratch* space) {
  const size_t total = std::reduce(sizes.begin(), sizes.end());
  return Bytes(space == nullptr ? nullptr : space->take(total), total).split(sizes);
}

std::vector<Bytes> views_of(const std::vector<shm::Chain>& chains) {
  std::vector<Bytes> views(chains.size());
  std::ranges::transform(chains, views.begin(), &shm::Chain::bytes);
  return views;
}

}  // namespace

Relay::Relay(const Circle& circle)
    : Collectives(circle.me, circle.size()),
      circle_(circle),
      team_(circle.party(), shm::Sizes::for_ranks(static_cast<int>(mates().size()))),
      bridge_(circle) {}

std::vector<Bytes> Relay::collect(Call& call, const Bytes& own, const std::vector<size_t>& sizes,
                                  Scratch& space) {
  std::vector<size_t> others = sizes;
  others[0] = 0;
  std::vector<Bytes> parts = lay_out(others, leads() ? &space : nullptr);
  team_.all_gather(call, leads() ? Bytes() : own, parts);
  parts[0] = own;
  return parts;
}

void Relay::hand_out(Call& call, const std::vector<Bytes>& parts, const Bytes& own) {
  std::vector<Bytes> outgoing(parts.size());
  std::vector<Bytes> incoming(parts.size());
  size_t longest = 0;
  for (size_t mate = 1; mate < parts.size(); ++mate) {
    outgoing[mate] = leads() ? parts[mate] : Bytes();
    longest = std::max(longest, parts[mate].size());
  }
  incoming[0] = leads() ? Bytes() : own;
  team_.all_to_all(call, outgoing, incoming, {{}, longest});
  if (leads()) {
    own.copy_from(parts[0]);
  }
}

std::byte* Relay::reduce_here(Call& call, const Bytes& input, const shm::Reduction& reduction) {
  if (team_.size() == 1 && !reduction.divides() && input.contiguous() != nullptr) {
    return input.contiguous();
  }
  std::byte* sum = leads() ? sum_.take(input.size()) : nullptr;
  team_.all_reduce(call, input, {sum, input.size()}, reduction);
  return sum;
}

void Relay::barrier(Call& call) {
  team_.barrier(call);
  if (leads()) {
    const std::vector<Bytes> none(circle_.hosts.size());
    bridge_.exchange(call, none, none);
  }
  team_.barrier(call);
}

void Relay::broadcast(Call& call, const Bytes& data, int root) {
  const auto holds_root = [&](const std::vector<int>& members) {
    return std::ranges::binary_search(members, root);
  };
  std::vector<size_t> sizes;
  for (const int mate : mates()) {
    sizes.push_back(mate == root ? data.size() : 0);
  }
  Scratch space;
  const std::vector<Bytes> parts = collect(call, rank() == root ? data : Bytes(), sizes, space);
  if (leads()) {
    const Bytes carried =
        holds_root(mates()) ? parts[std::ranges::find(mates(), root) - mates().begin()] : data;
    const auto host = std::ranges::find_if(circle_.hosts, holds_root) - circle_.hosts.begin();
    bridge_.broadcast(call, carried, static_cast<int>(host));
    if (holds_root(mates()) && rank() != root) {
      data.copy_from(carried);
    }
  }
  team_.broadcast(call, rank() == root && !leads() ? Bytes::discard(data.size()) : data, 0);
}

void Relay::all_reduce(Call& call, const Bytes& input, const Bytes& output,
                       const shm::Reduction& reduction) {
  const auto [here, across] = reduction.stages();
  size_t done = 0;
  do {
    const Bytes chunk = output.slice(done, kChunk);
    std::byte* sum = reduce_here(call, input.slice(done, kChunk), here);
    Bytes result = chunk;
    if (leads()) {
      std::byte* target = chunk.contiguous();
      target = target == nullptr ? sum_.take(chunk.size()) : target;
      bridge_.all_reduce(call, sum, target, chunk.size(), across);
      result = {target, chunk.size()};
      chunk.copy_from(target);
    }
    team_.broadcast(call, result, 0);
    done += chunk.size();
  } while (done < input.size());
}

void Relay::reduce_scatter(Call& call, std::span<const Bytes> inputs, const Bytes& output,
                           const shm::Reduction& reduction) {
  const auto [here, across] = reduction.stages();
  const size_t length = shm::round_up(kChunk / inputs.size(), shm::kLine);
  const size_t longest = std::ranges::max(inputs, {}, &Bytes::size).size();
  Scratch space;
  size_t done = 0;
  do {
    shm::Chain by_host;
    std::vector<size_t> host_sizes;
    std::vector<size_t> mate_sizes;
    for (const std::vector<int>& members : circle_.hosts) {
      const size_t before = by_host.bytes().size();
      for (const int member : members) {
        by_host.append(inputs[member].slice(done, length));
      }
      host_sizes.push_back(by_host.bytes().size() - before);
    }
    for (const int mate : mates()) {
      mate_sizes.push_back(inputs[mate].slice(done, length).size());
    }
    std::byte* sum = reduce_here(call, by_host.bytes(), here);
    const std::vector<Bytes> results = lay_out(mate_sizes, leads() ? &space : nullptr);
    if (leads()) {
      bridge_.reduce_scatter(call, Bytes(sum, by_host.bytes().size()).split(host_sizes),
                             space.take(0), across);  // which is where the results lie
    }
    hand_out(call, results, output.slice(done, length));
    done += length;
  } while (done < longest);
}

void Relay::all_gather(Call& call, const Bytes& input, std::span<const Bytes> outputs) {
  std::vector<size_t> sizes;
  for (const int mate : mates()) {
    sizes.push_back(outputs[mate].size());
  }
  Scratch space;
  const std::vector<Bytes> parts = collect(call, input, sizes, space);
  if (leads()) {
    const shm::Chain ours(parts);
    std::vector<shm::Chain> theirs(circle_.hosts.size());
    for (size_t host = 0; host < theirs.size(); ++host) {
      for (const int member : circle_.hosts[host]) {
        theirs[host].append(outputs[member]);
      }
    }
    bridge_.exchange(call, std::vector(theirs.size(), ours.bytes()), views_of(theirs));
    theirs[circle_.host].bytes().copy_from(ours.bytes());
  }
  team_.broadcast(call, shm::Chain(outputs).bytes(), 0);
}

void Relay::all_to_all(Call& call, std::span<const Bytes> inputs, std::span<const Bytes> outputs,
                       const shm::Traffic& traffic) {
  std::vector<size_t> sent(mates().size());
  std::vector<size_t> received(mates().size());
  for (size_t mate = 0; mate < mates().size(); ++mate) {
    for (int other = 0; other < size(); ++other) {
      sent[mate] += traffic.bytes(mates()[mate], other);
      received[mate] += traffic.bytes(other, mates()[mate]);
    }
  }
  const shm::Chain own_inputs(inputs);
  const shm::Chain own_outputs(outputs);
  Scratch sent_space;
  Scratch received_space;
  const std::vector<Bytes> from = collect(call, own_inputs.bytes(), sent, sent_space);
  const std::vector<Bytes> to = lay_out(received, leads() ? &received_space : nullptr);
  if (leads()) {
    // A mate's bytes are in the order of ranks. On the wire they are by sender, then by receiver.
    std::vector<std::vector<Bytes>> sources(mates().size());
    std::vector<std::vector<Bytes>> targets(mates().size());
    for (size_t mate = 0; mate < mates().size(); ++mate) {
      for (size_t other = 0, out = 0, in = 0; other < inputs.size(); ++other) {
        sources[mate].push_back(
            from[mate].slice(out, traffic.bytes(mates()[mate], static_cast<int>(other))));
        targets[mate].push_back(
            to[mate].slice(in, traffic.bytes(static_cast<int>(other), mates()[mate])));
        out += sources[mate].back().size();
        in += targets[mate].back().size();
      }
    }
    std::vector<shm::Chain> outgoing(circle_.hosts.size());
    std::vector<shm::Chain> incoming(circle_.hosts.size());
    for (size_t host = 0; host < outgoing.size(); ++host) {
      for (const std::vector<Bytes>& source : sources) {
        for (const int receiver : circle_.hosts[host]) {
          outgoing[host].append(source[receiver]);
        }
      }
      for (const int sender : circle_.hosts[host]) {
        for (const std::vector<Bytes>& target : targets) {
          incoming[host].append(target[sender]);
        }
      }
    }
    bridge_.exchange(call, views_of(outgoing), views_of(incoming));
    incoming[circle_.host].bytes().copy_from(outgoing[circle_.host].bytes());
  }
  hand_out(call, to, own_outputs.bytes());
}

}  // namespace lockstep::comm
