// A mutex in shared memory that the kernel releases when its holder dies.
#pragma once

#include <pthread.h>

#include <cerrno>

namespace lockstep::shm {

class RobustMutex {
 public:
  /// Called once, before any other process sees the mutex.
  void initialize() {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&mutex_, &attributes);
    pthread_mutexattr_destroy(&attributes);
  }

  void lock() { recover(pthread_mutex_lock(&mutex_)); }
  bool try_lock() { return recover(pthread_mutex_trylock(&mutex_)); }
  void unlock() { pthread_mutex_unlock(&mutex_); }

 private:
  bool recover(int result) {
    return result == 0 || (result == EOWNERDEAD && pthread_mutex_consistent(&mutex_) == 0);
  }

  pthread_mutex_t mutex_;
};

}  // namespace lockstep::shm
