#include "comm/device_engine.hpp"

#include <future>

namespace lockstep::comm {

DeviceEngine::DeviceEngine(const Circle& circle, c10::intrusive_ptr<c10d::Backend> backend,
                           c10::DeviceType device)
    : backend_(std::move(backend)), device_(device) {
  TORCH_CHECK_VALUE(
      backend_ && backend_->getRank() == circle.me && backend_->getSize() == circle.size(),
      "an engine has to be a backend in which this process is rank ", circle.me, " of ",
      circle.size());
  channel_ = shm::make_process_local<Channel>(circle, watch::Role::collective);
}

DeviceEngine::WorkPtr DeviceEngine::run(const Signature& signature, Timeout timeout,
                                        const Start& start, bool finish, const Body& announce) {
  WorkPtr work;
  channel_->run(signature, timeout, [&](shm::Collectives& ranks, Wait& wait) {
    announce ? announce(ranks, wait) : ranks.barrier(wait);
    work = start(*backend_);
    if (finish && work) {
      await(work, wait);
    }
  });
  return work;
}

// On a device, a work's wait() only makes the current stream wait. On the CPU it blocks, and cannot
// be interrupted, so a helper does it.
void DeviceEngine::await(const WorkPtr& work, Wait& wait) const {
  if (device_ != c10::kCPU) {
    work->wait();
    return;
  }
  std::packaged_task<void()> task([work] { work->wait(); });
  std::future<void> ended = task.get_future();
  channel_->circle().job->helpers().run_quietly(
      [task = std::make_shared<decltype(task)>(std::move(task))] { (*task)(); });
  while (ended.wait_for(shm::kTick) != std::future_status::ready) {
    wait.waiting_for(channel_->circle().ranks);
  }
  ended.get();
}

}  // namespace lockstep::comm
