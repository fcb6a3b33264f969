#include "core/features.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <tuple>

#include "core/common.h"
#include "core/runtime.h"
#include "wootz/build.h"

namespace wootz {
namespace {

constexpr std::pair<std::string_view, Features> kNames[] = {{"cpu", feature::cpu},
                                                            {"cuda", feature::cuda},
                                                            {"pdl", feature::pdl},
                                                            {"clusters", feature::clusters},
                                                            {"bulk_copy", feature::bulk_copy},
                                                            {"wgmma", feature::wgmma},
                                                            {"fp8_mma", feature::fp8_mma},
                                                            {"wide_access", feature::wide_access},
                                                            {"cublas", feature::cublas},
                                                            {"tcgen05", feature::tcgen05},
                                                            {"block_scaled_mma", feature::block_scaled_mma},
                                                            {"avx2", feature::avx2},
                                                            {"avx512", feature::avx512},
                                                            {"avx512_bf16", feature::avx512_bf16}};

bool is_jetson(int64_t arch) { return arch == 87 || arch == 101; }

/// One of nvcc's code names, such as sm_90a or compute_80.
struct Target {
  bool ptx;
  int64_t arch = 0;
  char suffix = 0;

  explicit Target(std::string_view name) : ptx(name.starts_with("compute_")) {
    const char* end = name.data() + name.size();
    const char* rest = std::from_chars(name.data() + name.find('_') + 1, end, arch).ptr;
    if (rest != end) suffix = *rest;
  }

  bool runs_on(int64_t card) const {
    if (suffix == 'a') return card == arch;
    if (ptx && !suffix) return card >= arch;
    // Machine code serves the later cards of its generation, but the Jetson boards stand apart.
    if (is_jetson(card) || is_jetson(arch)) return card == arch;
    return card / 10 == arch / 10 && card >= arch;
  }

  /// The driver takes machine code before PTX, and of either the newest.
  auto rank() const { return std::tuple(!ptx, arch, suffix != 0); }

  Features features() const {
    // Only what PTX promises for all later targets may be inferred from an order. The rest goes by name.
    Features features = feature::cuda;
    if (arch >= 89) features |= feature::fp8_mma;
    if (arch >= 100) features |= feature::wide_access;
    if (arch >= 90) features |= feature::pdl | feature::clusters | feature::bulk_copy;
    if (arch == 90 && suffix == 'a') features |= feature::wgmma;
    if (suffix && (arch == 100 || arch == 101 || arch == 103 || arch == 110)) features |= feature::tcgen05;
    if (suffix && (arch == 120 || arch == 121)) features |= feature::block_scaled_mma;
    return features;
  }
};

}  // namespace

Features features_of(int64_t arch, std::string_view targets) {
  std::optional<Target> best;
  std::istringstream names{std::string(targets)};
  for (std::string name; names >> name;) {
    const Target target(name);
    if (target.runs_on(arch) && (!best || target.rank() > best->rank())) best = target;
  }
  return best ? best->features() : 0;
}

DeviceInfo query_cpu() {
  DeviceInfo cpu;
#ifdef __x86_64__
  // Every CPU with AVX2 and FMA has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) cpu.features |= feature::avx2;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    cpu.features |= feature::avx512;
  }
  if (__builtin_cpu_supports("avx512bf16")) cpu.features |= feature::avx512_bf16;
#endif
  return cpu;
}

DeviceInfo describe_card(int64_t arch) {
  constexpr int64_t kFirstArch = 30;
  if (arch < kFirstArch) fail(Error::Kind::argument, "arch is ", arch, ", expected a number like 90 for sm_90");
  // A later card is taken to have the least.
  int64_t kib = arch < 80 ? 48 : 99;
  if (arch == 80 || arch == 87) kib = 163;
  if (arch == 90 || arch == 100 || arch == 101 || arch == 103 || arch == 110) kib = 227;
  return {.features = usable_features(arch), .arch = arch, .shared_memory = kib * 1024};
}

std::vector<std::string> feature_names(Features features) {
  std::vector<std::string> names;
  for (const auto& [name, bit] : kNames) {
    if (features & bit) names.emplace_back(name);
  }
  return names;
}

Features feature_named(std::string_view name) {
  std::string known;
  for (const auto& [candidate, bit] : kNames) {
    if (candidate == name) return bit;
    known += concat(' ', candidate);
  }
  fail(Error::Kind::argument, "unknown feature '", name, "', expected one of:", known);
}

}  // namespace wootz
