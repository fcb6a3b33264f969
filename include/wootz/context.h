#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "wootz/tensor.h"

namespace wootz {

/// What a kernel can ask of a device, as a set of bits. Later cards lack some features of earlier ones.
using Features = uint64_t;

namespace feature {
inline constexpr Features cpu = 1 << 0;
inline constexpr Features cuda = 1 << 1;       ///< The instructions of sm_80: `mma.sync`, `cp.async` and `mbarrier`.
inline constexpr Features pdl = 1 << 2;        ///< Programmatic dependent launch.
inline constexpr Features clusters = 1 << 3;   ///< Thread block clusters and their shared memory.
inline constexpr Features bulk_copy = 1 << 4;  ///< TMA.
inline constexpr Features wgmma = 1 << 5;
inline constexpr Features fp8_mma = 1 << 6;            ///< FP8 tensor cores.
inline constexpr Features wide_access = 1 << 7;        ///< Loads and stores of 256 bits.
inline constexpr Features cublas = 1 << 8;             ///< cuBLASLt was found on the machine.
inline constexpr Features tcgen05 = 1 << 9;            ///< The tensor cores of the sm_100 family and of Thor.
inline constexpr Features block_scaled_mma = 1 << 10;  ///< Those of the sm_120 family.
inline constexpr Features avx2 = 1 << 11;              ///< Of an x86 CPU, with FMA and F16C.
inline constexpr Features avx512 = 1 << 12;            ///< Its parts F, BW, DQ and VL.
inline constexpr Features avx512_bf16 = 1 << 13;
}  // namespace feature

WOOTZ_API std::vector<std::string> feature_names(Features features);

/// The feature with this name in `wootz::feature`.
WOOTZ_API Features feature_named(std::string_view name);

struct Call;
struct Record;

/// All that the choice of a kernel and of its tiles depends on, besides the arguments.
struct DeviceInfo {
  Features features = feature::cpu;  ///< Those that both the card and this build's code for it have.
  int64_t arch = 0;                  ///< 90 for sm_90; 0 for the CPU.
  int64_t sms = 0;
  int64_t shared_memory = 0;       ///< The most bytes that one block may have.
  int64_t batch_invariant = 0;     ///< As in `Settings`.
  const Record* record = nullptr;  ///< Likewise. A context's own lasts as long as it does.
};

/// Runs `task(closure, begin, end)` on disjoint ranges that cover [0, count), and returns when all have ended.
using ParallelFor = void (*)(int64_t count, void (*task)(const void* closure, int64_t begin, int64_t end),
                             const void* closure);

struct Settings {
  Features disabled = 0;               ///< Act as a card without these. `feature::pdl` turns PDL off.
  int64_t max_sms = 0;                 ///< Plan for at most so many SMs; 0 is all.
  int64_t max_shared_memory = 0;       ///< Give a block at most so many bytes; 0 is the card's limit.
  const char* kernel = nullptr;        ///< The op that has a kernel of this name runs it or throws. Not kept.
  ParallelFor parallel_for = nullptr;  ///< The thread pool for CPU kernels. By default they start their own threads.
  int64_t variant = 0;  ///< If set, a kernel that has several tile shapes takes this one, from 1, or throws.
  /// A token's results have the same bits whatever else is in the batch, and however many of its request's tokens are.
  int64_t batch_invariant = 0;
  const Record* record = nullptr;  ///< What `wootz check` and `wootz tune` found, from `read_record`. It is copied.
  void (*observe)(const Call&) = nullptr;  ///< Told of each kernel that is about to run. It slows the host.
};

/// Where and how ops run: one device, one stream, and the settings. Use it from one thread at a time.
class WOOTZ_API Context {
 public:
  /// `stream` is a `cudaStream_t` of that device.
  explicit Context(Device device = Device::cpu(), void* stream = nullptr, const Settings& settings = {});
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  Device device() const;
  void* stream() const;
  const Settings& settings() const;

  /// The device, less what the settings take away.
  const DeviceInfo& info() const;

 private:
  struct State;
  State* state_;
};

/// Makes all earlier work on the stream finish before any later kernel starts.
///
/// Kernels read packed weights while their predecessor still runs. Call this after writing to packed weights by any
/// means other than `pack`.
WOOTZ_API void fence(Context& context);

}  // namespace wootz
