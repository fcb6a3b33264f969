#pragma once

#include "core/common.h"

namespace wootz {

/// Hands out a workspace in aligned parts. Without one, it only counts.
class Carver {
 public:
  explicit Carver(void* workspace) : workspace_(static_cast<char*>(workspace)) {}

  template <class T>
  T* take(int64_t count) {
    T* taken = workspace_ ? reinterpret_cast<T*>(workspace_ + bytes_) : nullptr;
    bytes_ += round_up(count * int64_t{sizeof(T)}, 128);
    return taken;
  }

  int64_t bytes() const { return bytes_; }

 private:
  char* workspace_;
  int64_t bytes_ = 0;
};

}  // namespace wootz
