// What the host tells the persistent kernel: a schedule of phases, which is that kernel's one parameter.
#pragma once

#include "attention/problem.h"
#include "core/pipeline_layout.h"
#include "epilogue/activation.h"
#include "epilogue/rounding.h"
#include "ops/delta/problem.h"
#include "ops/route/kernels.h"

namespace wootz::persistent {

/// The warps of a block that multiply. A producer and a finisher follow them.
inline constexpr int kConsumers = 8;

/// Each of them takes two small tiles from a stage, or a large one, or a slice of a row-major one.
constexpr int tiles_per_stage(const FormatInfo& format) {
  return format.tiled ? kConsumers * (format.small_tiles() ? 2 : 1) : kConsumers / 2;
}

/// So many stages under way keep memory busy, and polls would queue behind any more. 16-bit weights gain from another.
inline constexpr int kWindow = 2;

/// What a stage of weights is the last of. Each implies those before it.
enum class Ends : int { nothing, slot, result, phase };

/// Each stage of weights has one. It tells the consumers all that they need to know of their share.
struct StageHeader {
  struct alignas(16) Order {
    int tiles, first_k_block;  ///< The latter of x.
    float weight;              ///< Of the slot.
    Ends ends;
  } order;
  /// Of its rows by pairs, if it ends a slot. Those of a row-major weight lie in two runs, from `first_scales` on.
  float scales[kWarpTileRows];
  int first_scales[2];

  WOOTZ_INLINE float scale(int side, int index) const { return scales[first_scales[side] + index]; }
};

inline constexpr int kMostSlots = 32, kMostExperts = 512;
/// With that of a shared expert, and padding.
inline constexpr int kMostLogits = kMostExperts + 4;

inline constexpr int kMostSegments = 4;

/// Of attention: the keys of a stage, and the splits of a KV head's keys.
inline constexpr int kStepKeys = 32, kMostSplits = 64;
/// So many warps share a split, with a slice of the values' columns each.
constexpr int slices_of(int dim) { return std::max(dim / 64, 2); }

constexpr bool is_head_dim(int64_t dim) { return dim == 64 || dim == 128 || dim == 256 || dim == 512; }

/// A stage has so many columns of its keys and their values together.
constexpr int stage_columns(int dim) { return std::min(2 * dim, 256); }

/// Of the delta rule: a piece is 32 rows of a head's state.
inline constexpr int kHeadPieces = delta::kMaxDim / kWarpTileRows;
/// The value heads of a key head. A warp has a lane for each of their pieces.
inline constexpr int kMostGroup = 32 / kHeadPieces;

/// What a piece of that needs of the token.
struct DeltaInputs {
  alignas(16) float mixed[3][delta::kMaxDim];
  float decay, beta;
};

/// A vector of 16-bit values that one phase leaves for another. If K was split in two, the residual and both parts
/// follow each other as terms, which the readers add up. So the large one is still rounded only once.
struct Mail {
  static constexpr int kMostTerms = 3;
  char* data;
  int bytes, terms;  ///< The former of each.
};

struct Norm {
  const char* weight;
  float inverse_width, eps, offset;
};

struct Input {
  Mail mail;  ///< Without any, what the last phase left in shared memory serves.
  Norm norm;  ///< Optional.
};

enum class Kind : int8_t { end, gemm, dots, choice, attention, delta, branch };

/// It follows a GEMM whose weight is row-major.
struct RowMajor {
  int descriptor;  ///< Where it lies on the tape.
  int expert_pairs;
  int x_vectors;
  Divisor slot_vectors;
  Rounding rounding;  ///< Of x.

  const float* scales;
  int expert_scales, row_scales;  ///< Their strides.
  int row_shift;
  int pair_rows, run_rows;  ///< From a row to the next pair's, and from a warp tile's first run of 16 to its second.
  bool block_scales;
};

/// A linear layer, or one projection of the chosen experts. A block's share of it is whole results: the 32 sums of a
/// warp tile, over one part.
struct GemmPhase {
  Kind kind = Kind::gemm;
  int8_t format;  ///< Among `Formats`.
  bool row_major;
  bool has_row_scales;  ///< They follow the tiles.
  int8_t stage_tiles, window;
  int8_t slots;     ///< 0 for a linear layer.
  bool adds_slots;  ///< Whether each has its own columns of x, and its weight in one sum.
  Input x;
  Mail residual;
  char* out;  ///< The results, in their order. After two parts, the residual follows as a term of its own.
  Gate gate;

  const char* weights;
  const uint16_t* bias;
  int64_t expert_pitch;
  int bias_stride;
  int k_blocks;
  Divisor warp_tiles;
  int part_size;  ///< Of the `units`.
  int results;    ///< Those that one block has the whole of.
  int16_t tile_bytes, first_block;

  /// Those that would leave most blocks without one in the last round, as in stream-K. Blocks begin with a segment of
  /// one each, and leave its sums in the mail. So they have long arrived when the first segment's block adds them up.
  struct Leftovers {
    float* sums;
    Divisor segments;  ///< Of each.
    int16_t blocks, segment_size;
  } leftovers;

  /// What its parts divide.
  WOOTZ_INLINE int units() const { return slots ? slots : k_blocks; }
  WOOTZ_INLINE const RowMajor& rows() const { return *reinterpret_cast<const RowMajor*>(this + 1); }
  WOOTZ_INLINE bool rounds() const { return row_major && rows().rounding.rounds(); }
};

/// Rope, the cache write, attention and its combine.
struct AttentionPhase {
  Kind kind = Kind::attention;
  bool interleaved;
  int dim, half;       ///< The latter of the values that are rotated.
  const char* qkv[3];  ///< In the mail.
  int head_bytes[3];   ///< From one to the next.
  int gate_bytes;
  const char* gates;            ///< Optional, in the mail. Their sigmoids multiply the result.
  const char* norm_weights[3];  ///< Each is optional.
  char* out;

  Batch batch;
  PageTable pages;
  Rows caches[2];
  Indices positions, slots;
  View<const float> cos_sin;
  int last_position, cache_slots;
  Divisor page_size;
  Floats sinks;
  float scale, eps, offset;  ///< The first to base 2.

  Divisor kv_heads;
  int group;
  int head_blocks, block_splits;  ///< A KV head has so many blocks, with so many splits each.
  int pieces;                     ///< Of the output, with 32 columns each.
  float *partials, *lses;         ///< [pieces][splits][32] and [pieces][splits], in the mail.

  WOOTZ_INLINE int splits() const { return head_blocks * block_splits; }
};

/// The convolution, the recurrence and the gated norm. It leaves their result in every block as x.
struct DeltaPhase {
  Kind kind = Kind::delta;
  bool wide_states;  ///< Whether they are float32.
  int pieces;
  Divisor group;
  delta::Batch batch;
  delta::Inputs<uint16_t> in;  ///< q, k and v are in the mail, as are the gates and z.
  delta::Gates<float> gates;
  View<const uint16_t, 3> z;
  View<char, 3> states;
  const uint16_t* norm_weight;
  float eps;

  // In the mail. The second is silu(z) times the norm's weight.
  char *out, *factors;
};

/// A sublayer's result gets a norm of its own, and is added to the hidden states. Their norm is left as x.
struct BranchPhase {
  Kind kind = Kind::branch;
  Input branch;
  Mail hidden;
  const uint16_t* scale;  ///< Optional, of the sum.
  char* out;
  const char* weight;  ///< Of the second norm.
};

/// A small 16-bit weight, of which a block has a row or two.
struct DotsPhase {
  Kind kind = Kind::dots;
  int rows, row_bytes;
  Input x;
  View<const char> weight;
  const uint16_t* bias;
  float* out;
};

/// The choice of experts.
struct ChoicePhase {
  Kind kind = Kind::choice;
  int rows;
  const float* logits;  ///< In the mail.
  Router router;        ///< Its logits and results are to be in shared memory.
  int shared_logit;     ///< Its row, if there is one.
  Divisor group_size;
  int slots, routed;

  /// Weights of the next sublayer, for L2. Memory would idle until the choice, and they need not compete after it.
  int ahead_bytes;
  const char* ahead;
};

/// The experts that the last router chose, in each block's shared memory. One that is absent has id -1.
struct Choices {
  int32_t ids[kMostSlots];
  float weights[kMostSlots];
};

/// What consumers share while they receive x.
struct Statistics {
  alignas(16) float squares[2][kConsumers];
  uint32_t largest[kMostSlots];  ///< The bits of each slot's.
};

struct Schedule {
  static constexpr int kDescriptorBytes = 128, kTapeBytes = 32 * kKiB - 2 * kDescriptorBytes;

  PipelineLayout stages, sums;  ///< From the producer to the consumers, and from those to the finisher.
  // In shared memory, after the stages.
  int x_offset, x_scales_offset, headers_offset, sums_offset, statistics_offset, choices_offset, router_offset;
  int shared_memory;
  int last_descriptor;
  int longest_delay;  ///< In nanoseconds. For tests, a warp may sleep for up to so long before each phase.

  /// Phases, each of which begins with its kind. TMA's descriptors fill it from the end.
  alignas(kDescriptorBytes) char tape[kTapeBytes];
};

}  // namespace wootz::persistent
