#include "core/pipeline_layout.h"

#include <unistd.h>

#include <string_view>

namespace wootz {

bool under_sanitizer() {
  static const bool found = [] {
    for (char** variable = environ; variable && *variable; ++variable) {
      if (std::string_view(*variable).starts_with("NV_SANITIZER_")) return true;
    }
    return false;
  }();
  return found;
}

}  // namespace wootz
