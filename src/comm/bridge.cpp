#include "comm/bridge.hpp"

#include <cstring>

#include "watch/hash.hpp"

namespace lockstep::comm {
namespace {

constexpr size_t kHeader = 64;  // the signature, and padding that keeps the data aligned

/// Requests to several hosts that run at once.
class Batch {
 public:
  void add(int rank, std::unique_ptr<Request> request) {
    requests_.emplace_back(rank, std::move(request));
  }

  void finish(Call& call) {
    for (const auto& [rank, request] : requests_) {
      Request::State state{};
      while ((state = request->await()) == Request::State::pending) {
        call.waiting_for({&rank, 1});
      }
      if (state == Request::State::broken) {
        call.disconnected({&rank, 1});
      }
    }
  }

 private:
  std::vector<std::pair<int, std::unique_ptr<Request>>> requests_;
};

}  // namespace

Bridge::Bridge(const Circle& circle)
    : job_(*circle.job),
      me_(circle.host),
      tag_(Engine::tag_for(watch::Hash(circle.key).value())),
      frame_bytes_(shm::round_up((size_t{256} << 10) / (circle.hosts.size() - 1), kHeader)) {
  for (const std::vector<int>& members : circle.hosts) {
    leaders_.push_back(circle.ranks[members.front()]);
  }
}

void Bridge::exchange(Call& call, std::span<const Bytes> outgoing,
                      std::span<const Bytes> incoming) {
  const size_t stride = kHeader + frame_bytes_;
  std::byte* sent = frames_.take(2 * leaders_.size() * stride);
  std::byte* received = sent + leaders_.size() * stride;
  const uint64_t signature = call.signature();
  std::vector<Bytes> large_out(leaders_.size());
  std::vector<Bytes> large_in(leaders_.size());

  Batch batch;
  for (size_t step = 1; step < leaders_.size(); ++step) {
    const size_t host = (me_ + step) % leaders_.size();
    const int leader = leaders_[host];
    batch.add(leader, job_.engine().receive(leader, tag_, {received + host * stride, stride}));
    Bytes rider = outgoing[host];
    if (!is_small(rider.size())) {
      std::swap(rider, large_out[host]);
    }
    std::byte* frame = sent + host * stride;
    std::memset(frame, 0, kHeader);
    std::memcpy(frame, &signature, sizeof signature);
    rider.copy_to(frame + kHeader);
    batch.add(leader, job_.send(leader, tag_, {frame, kHeader + rider.size()}));
  }
  batch.finish(call);

  for (size_t host = 0; host < leaders_.size(); ++host) {
    if (host != me_ && std::memcmp(received + host * stride, &signature, sizeof signature) != 0) {
      call.mismatched();
    }
  }
  for (size_t host = 0; host < leaders_.size(); ++host) {
    if (!is_small(incoming[host].size())) {
      large_in[host] = incoming[host];
    } else if (host != me_) {
      incoming[host].copy_from(received + host * stride + kHeader);
    }
  }
  transfer(call, large_out, large_in);
}

void Bridge::transfer(Call& call, std::span<const Bytes> outgoing,
                      std::span<const Bytes> incoming) {
  std::vector<Scratch> packed(2 * leaders_.size());  // for data that is not in one piece
  std::vector<std::pair<const Bytes*, const std::byte*>> to_unpack;
  Batch batch;
  for (size_t step = 1; step < leaders_.size(); ++step) {
    const size_t host = (me_ + step) % leaders_.size();
    const int leader = leaders_[host];
    if (const Bytes& in = incoming[host]; !in.empty()) {
      std::byte* data = in.contiguous();
      if (data == nullptr) {
        data = packed[2 * host].take(in.size());
        to_unpack.emplace_back(&in, data);
      }
      batch.add(leader, job_.engine().receive(leader, tag_, {data, in.size()}));
    }
    if (const Bytes& out = outgoing[host]; !out.empty()) {
      std::byte* data = out.contiguous();
      if (data == nullptr) {
        data = packed[2 * host + 1].take(out.size());
        out.copy_to(data);
      }
      batch.add(leader, job_.send(leader, tag_, {data, out.size()}));
    }
  }
  batch.finish(call);
  for (const auto& [target, data] : to_unpack) {
    target->copy_from(data);
  }
}

std::vector<Bytes> Bridge::cut(const Bytes& data) const {
  const size_t length =
      shm::round_up((data.size() + leaders_.size() - 1) / leaders_.size(), kHeader);
  std::vector<Bytes> parts(leaders_.size());
  for (size_t host = 0; host < parts.size(); ++host) {
    parts[host] = data.slice(host * length, length);
  }
  return parts;
}

// Large data is dealt out and then passed on by everyone, so the root sends it less than twice.
void Bridge::broadcast(Call& call, const Bytes& data, int root) {
  const bool direct = leaders_.size() == 2 || is_small(data.size());
  const bool is_root = std::cmp_equal(me_, root);
  const std::vector<Bytes> none(leaders_.size());
  const std::vector<Bytes> parts = direct ? std::vector(leaders_.size(), data) : cut(data);
  std::vector<Bytes> incoming = none;
  incoming[root] = is_root ? Bytes() : parts[me_];
  exchange(call, is_root ? parts : none, incoming);
  if (!direct) {
    std::vector<Bytes> outgoing(leaders_.size(), parts[me_]);
    outgoing[root] = {};
    transfer(call, outgoing, is_root ? none : parts);
  }
}

void Bridge::reduce_scatter(Call& call, std::span<const Bytes> parts, std::byte* output,
                            const shm::Reduction& reduction) {
  const size_t bytes = parts[me_].size();
  std::byte* place = parts_.take(bytes * (leaders_.size() - 1));
  std::vector<Bytes> incoming(leaders_.size());
  std::vector<const std::byte*> sources(leaders_.size(), parts[me_].contiguous());
  for (size_t host = 0; host < leaders_.size(); ++host) {
    if (host != me_) {
      incoming[host] = {place, bytes};
      sources[host] = place;
      place += bytes;
    }
  }
  exchange(call, parts, incoming);
  reduction(output, sources, bytes);
}

// With little data, everyone gets everything in one trip. Otherwise each host reduces one part and
// passes it on: two trips, and less than twice the data on each host's link.
void Bridge::all_reduce(Call& call, std::byte* input, std::byte* output, size_t bytes,
                        const shm::Reduction& reduction) {
  if (is_small(bytes)) {
    reduce_scatter(call, std::vector(leaders_.size(), Bytes(input, bytes)), output, reduction);
    return;
  }
  const std::vector<Bytes> results = cut({output, bytes});
  reduce_scatter(call, cut({input, bytes}), results[me_].contiguous(), reduction);
  transfer(call, std::vector(leaders_.size(), results[me_]), results);
}

}  // namespace lockstep::comm
