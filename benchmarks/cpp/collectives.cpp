// Lockstep's collectives from C++ beside MPI's, in the same processes. Prints a line of JSON for
// each call and size. Every call's input has just been written, and the time of that is left out.
//
//   mpirun -n 2 build/bench/collectives CALL BYTES...

#include <mpi.h>

#include <cstdio>
#include <cstring>

#include "race.hpp"

namespace {

using Action = std::function<void()>;

/// Lockstep's call, and the best ways that MPI has to do the same.
std::vector<Action> rivals_for(const std::string& call, const lockstep::Group& world,
                               const at::Tensor& own, const at::Tensor& other) {
  const auto count = static_cast<int>(own.numel());
  const int share = count / world.size();
  const int rank = world.rank();
  const at::Tensor own_part = own.narrow(0, 0, share);
  const at::Tensor other_part = other.narrow(0, 0, share);
  void* in = own.data_ptr();
  void* out = other.data_ptr();
  MPI_Comm all = MPI_COMM_WORLD;
  if (call.starts_with("all_reduce")) {
    // Standard MPI has no half precision, so it gets as many bytes of float32.
    const at::Tensor typed = own.view(call.ends_with("bfloat16")  ? at::kBFloat16
                                      : call.ends_with("float16") ? at::kHalf
                                                                  : at::kFloat);
    return {[=] { world.all_reduce(typed); },
            [=] { MPI_Allreduce(MPI_IN_PLACE, in, count, MPI_FLOAT, MPI_SUM, all); },
            [=] { MPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, all); }};
  }
  if (call == "broadcast") {
    return {[=] { world.broadcast(own, 0); }, [=] { MPI_Bcast(in, count, MPI_FLOAT, 0, all); }};
  }
  if (call == "reduce") {
    return {
        [=] { world.reduce(own, 0); },
        [=] { MPI_Reduce(rank == 0 ? MPI_IN_PLACE : in, in, count, MPI_FLOAT, MPI_SUM, 0, all); },
        [=] { MPI_Reduce(in, out, count, MPI_FLOAT, MPI_SUM, 0, all); }};
  }
  if (call == "all_gather") {
    return {[=] { world.all_gather(other, own_part); },
            [=] { MPI_Allgather(in, share, MPI_FLOAT, out, share, MPI_FLOAT, all); }};
  }
  if (call == "reduce_scatter") {
    return {[=] { world.reduce_scatter(other_part, own); },
            [=] { MPI_Reduce_scatter_block(in, out, share, MPI_FLOAT, MPI_SUM, all); }};
  }
  if (call == "all_to_all") {
    return {[=] { world.all_to_all(other, own); },
            [=] { MPI_Alltoall(in, share, MPI_FLOAT, out, share, MPI_FLOAT, all); }};
  }
  TORCH_CHECK(call == "ping_pong" && world.size() == 2, "cannot time ", call);
  return {[=] {
            for (const int sender : {0, 1}) {
              rank == sender ? world.send(own, 1 - rank) : world.recv(own, sender);
            }
          },
          [=] {
            for (const int sender : {0, 1}) {
              rank == sender ? MPI_Send(in, count, MPI_FLOAT, 1 - rank, 0, all)
                             : MPI_Recv(in, count, MPI_FLOAT, sender, 0, all, MPI_STATUS_IGNORE);
            }
          }};
}

void compare(const std::string& call, int64_t bytes, const lockstep::Group& world) {
  const int64_t unit = call == "all_reduce" ? 1 : world.size();
  const at::Tensor own = at::zeros({(bytes / 4 + unit - 1) / unit * unit});
  const at::Tensor other = at::zeros_like(own);
  std::vector<Action> actions = rivals_for(call, world, own, other);
  actions.emplace_back([] {});  // the writing alone
  std::vector<bench::Rival> rivals;
  rivals.reserve(actions.size());
  for (const Action& action : actions) {
    rivals.emplace_back([&, data = own.data_ptr(), size = own.nbytes()](int64_t repeats) {
      return bench::seconds_of([&] {
        for (int64_t repeat = 0; repeat < repeats; ++repeat) {
          std::memset(data, 0x3c, size);
          action();
        }
      });
    });
  }
  const std::vector<double> times = bench::race(rivals, bytes > (8 << 20) ? 2 : 0.8, 15);
  if (world.rank() == 0) {
    const double ours = times.front() - times.back();
    const double mpi = *std::min_element(times.begin() + 1, times.end() - 1) - times.back();
    std::printf(R"({"call": "%s", "bytes": %ld, "lockstep": %.3e, "mpi": %.3e, "speed_up": %.2f})"
                "\n",
                call.c_str(), bytes, ours, mpi, mpi / ours);
    std::fflush(stdout);
  }
}

}  // namespace

int main(int count, char** arguments) {
  MPI_Init(&count, &arguments);
  const lockstep::Group world = lockstep::init();
  for (int index = 2; index < count; ++index) {
    compare(arguments[1], std::stol(arguments[index]), world);
  }
  lockstep::shutdown();
  MPI_Finalize();
}
