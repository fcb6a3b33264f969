// What a product's options say about the kernels around it, which decides how it overlaps with them.
#pragma once

#include "wootz/linear.h"

namespace wootz {

struct Neighbours {
  /// The wait for x is then long, and its loads must not queue behind weights.
  bool follows_norm = false;
  /// Whether this kernel is to do that norm. One that has been done leaves `normalized` as x.
  bool normalizes = false;
  /// A norm is likely to follow, and the next kernel has that much longer to fill its ring.
  bool adds = false;

  static Neighbours of(const LinearArgs& args) {
    return {bool(args.normalized), args.normalized && args.normalized.data != args.x.data, bool(args.residual)};
  }

  /// Within a layer, keeping a launch's own blocks on separate SMs gains more than the overlap that it costs.
  bool in_layer() const { return follows_norm || adds; }

  bool operator==(const Neighbours&) const = default;
};

/// Within a layer, the next kernel may start when a block has so many bytes of unpacked weights left to request.
inline constexpr int kLayerReleaseBytes = 160 * 1024;

}  // namespace wootz
