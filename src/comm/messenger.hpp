// A group's sends and receives: watched, and moved along even while nobody waits for them.
#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "comm/channel.hpp"
#include "comm/route.hpp"

namespace lockstep::comm {

struct Post : Parcel {
  Signature signature;
  Timeout timeout = watch::kForever;
  OnDone on_done;
  /// Says what a label stands for, such as "float32[4]".
  std::string (*describe)(const shm::Label&) = nullptr;

  // The messenger's own notes.
  watch::CallId id;
  watch::Stream::Posting posting;
  std::list<std::shared_ptr<Post>>::iterator entry;
  bool listed = true;  // `entry` is valid
  shm::Clock::time_point started;
  std::atomic<int> followers{0};
  std::atomic<bool> attended{false};
  std::once_flag settled;
};

class Messenger : public std::enable_shared_from_this<Messenger> {
 public:
  explicit Messenger(Circle circle);

  void start(const std::shared_ptr<Post>& post);
  /// Returns false if `limit` passes first, which does the transfer no harm.
  bool wait(Post& post, Timeout limit = watch::kForever) {
    return wait(post, limit, limit == watch::kForever ? post.timeout : watch::kForever);
  }
  /// Has a helper wait, for a user who polls or has a future and must hear of a lost peer too.
  void attend(const std::shared_ptr<Post>& post);

  void close();

 private:
  bool wait(Post& post, Timeout limit, Timeout timeout, const std::string* site = nullptr);
  /// Moves the post along without the watch's knowledge. False if it gave up at a tick.
  bool follow(const std::shared_ptr<Post>& post, const std::function<bool()>& give_up = {});
  /// Settles a post that has ended well, and has any other ending reported.
  void conclude(const std::shared_ptr<Post>& post);
  void settle(Post& post, const std::exception_ptr& error);
  /// Looks after the posts that nobody waits for, until there have been none for a while.
  void sweep();
  void follow_in_background(const std::shared_ptr<Post>& post);
  std::vector<std::shared_ptr<Post>> open_posts();

  Circle circle_;
  watch::Stream stream_;
  std::unique_ptr<Route> route_;
  std::atomic<int> waiters_{0};
  std::atomic<size_t> followers_{0};

  std::mutex mutex_;
  std::list<std::shared_ptr<Post>> open_;
  bool sweeping_ = false;
  shm::Clock::time_point last_start_;
};

}  // namespace lockstep::comm
