// Rank 1 of a job whose other ranks are written in Python. Among its own kind, it fails at once.

#include <ATen/ATen.h>

#include <lockstep/group.hpp>

int main() {
  const lockstep::Group world = lockstep::init();
  const at::Tensor tensor = at::full({1000L * world.rank()}, 10.0);
  world.all_reduce(tensor);
  world.broadcast(tensor.mul_(2), 1);
  world.all_gather(at::empty({world.size()}, at::kLong), at::full({1}, 7, at::kLong));
  lockstep::new_group({0, 2});
  lockstep::new_group({0, 1})->all_reduce(tensor, lockstep::ReduceOp::MAX);
  world.recv(tensor, 0, 5);
  world.send(tensor + 1, 0);
  world.barrier();
}
