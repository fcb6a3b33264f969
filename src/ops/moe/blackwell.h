// The experts for many tokens on Blackwell's tensor cores, with CUTLASS. None of its kernels has run on hardware.
//
// The passes are those of grouped.h, with one tile of rows for each expert, which is a group to CUTLASS. Its GEMMs
// leave bare float32 sums, which a job then scales and activates.
#pragma once

#include "gemm/blackwell/grouped.h"
#include "ops/moe/grouped.h"
#include "wootz/moe.h"

namespace wootz::blackwell {

using GroupLauncher = void (*)(Context&, const Groups&, char* scratch);

bool suits(Family family, const FormatInfo& format, Form form, const MoeArgs& args);

/// `suits`, in words.
std::string takes_of_experts(Family family, const FormatInfo& format, Form form);

/// The bytes that `run_groups` needs on this device, or 0 if no row would take the arguments.
int64_t groups_size(const MoeArgs& args, const DeviceInfo& device);

void run_groups(Context& context, const MoeArgs& args, GroupLauncher multiply);

template <Family kFamily, class Format, Form kForm>
Kernel<MoeArgs> row_of_experts(const char* name) {
  void (*launch)(Context&, const MoeArgs&) = nullptr;
  if constexpr (is_built(kFamily)) {
    launch = [](Context& context, const MoeArgs& args) {
      run_groups(context, args, GroupedGemm<kFamily, Format, kForm>::launch);
    };
  }
  return {name,
          needs_of(kFamily),
          launch,
          [](const MoeArgs& args) { return suits(kFamily, Format::kInfo, kForm, args); },
          takes_of_experts(kFamily, Format::kInfo, kForm),
          kVaries | kUnproven,
          kTakesCodes};
}

// What `run_groups` keeps in its workspace, behind what all grouped kernels do.

struct GroupBuffers : Buffers {
  float* sums;    ///< [slots][n], for each projection in turn.
  char* scratch;  ///< A GEMM's.

  // For NVFP4.
  Tensor token_codes, token_group_scales;  ///< Of x, unless it comes so.
  uint8_t* tiles;                          ///< The groups' scales of either projection's rows.
  int32_t* scale_rows;                     ///< Of each row, among those.

  GroupBuffers(const MoeArgs& args, int64_t sms);

  /// `rows` are grouped.
  Groups groups(const MoeArgs& args, bool down, const ScaledRows& rows) const;
};

}  // namespace wootz::blackwell
