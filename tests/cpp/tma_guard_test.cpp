#include "core/tma_guard.h"

#include <array>

#include "support.h"

namespace wootz::test {
namespace {

using Descriptor = std::array<uint64_t, 16>;

Descriptor all_set() {
  Descriptor words{};
  words.fill(~uint64_t{0});
  return words;
}

Descriptor guarded(uint64_t row_bytes, std::array<uint64_t, 3> extents, std::array<uint64_t, 3> strides) {
  Descriptor words = all_set();
  guard_small_tensor(words, row_bytes, extents, strides);
  return words;
}

TEST(TmaGuard, ClearsBit85JustWhereATensorSpansUnder128KiB) {
  Descriptor cleared = all_set();
  cleared[1] = 0xFFFF'FFFF'FFDF'FFFF;
  EXPECT_EQ(guarded(1024, {128, 1, 1}, {1024, 128, 128}), all_set());
  EXPECT_EQ(guarded(1008, {128, 1, 1}, {1024, 128, 128}), cleared);  // The last row's padding does not count.
  EXPECT_EQ(guarded(4096, {64, 4, 2}, {16, 4096, 65536}), cleared);  // Overlapping rows count once.
  EXPECT_EQ(guarded(16, {2, 1, 2}, {16, 128, 1 << 17}), all_set());  // The gaps between rows do.
}

}  // namespace
}  // namespace wootz::test
