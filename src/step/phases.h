// What the host tells the persistent kernel: a schedule of phases, which is that kernel's one parameter.
#pragma once

#include "attention/problem.h"
#include "core/pipeline_layout.h"
#include "epilogue/activation.h"
#include "formats/format.h"
#include "ops/route/kernels.h"

namespace wootz::persistent {

/// The warps of a block that multiply. A producer and a finisher follow them.
inline constexpr int kConsumers = 8;

/// The tiles that each of them takes from a stage.
constexpr int tiles_per_turn(const FormatInfo& format) { return format.small_tiles() ? 2 : 1; }

/// What a stage of weights is the last of. Each implies those before it.
enum class Ends : int { nothing, slot, result, phase };

/// A stage of weights begins with this. It tells the consumers all that they need to know of their share.
struct StageHeader {
  struct alignas(16) Order {
    int tiles, first_line;  ///< The latter of x.
    float weight;           ///< Of the slot.
    Ends ends;
  } order;
  float row_scales[kWarpTileRows];  ///< If it ends a slot.
};

inline constexpr int kMostSlots = 32, kMostExperts = 512;

/// Of attention: the keys of a stage, and the splits of a KV head's keys.
inline constexpr int kStepKeys = 32, kMostSplits = 64;
/// Two warps share a split, with half of the values' columns each.
inline constexpr int kSlices = 2;

/// A vector of 16-bit values that one phase leaves for another. If K was split in two, the residual and both parts
/// follow each other as terms, which the readers add up. So the large one is still rounded only once.
struct Mail {
  static constexpr int kMostTerms = 3;
  char* data;
  int bytes, terms;  ///< The former of each.
};

struct Input {
  Mail mail;                ///< Without any, the last phase's input serves again.
  const char* norm_weight;  ///< If it is to be normalised.
  float inverse_width, eps, offset;
};

enum class Kind : int8_t { end, gemm, attention, route };

/// A linear layer, or one projection of the chosen experts. A block's share of it is whole results: the 32 sums of a
/// warp tile, over one part.
struct GemmPhase {
  Kind kind = Kind::gemm;
  int8_t format;    ///< Among `Formats`.
  bool adds_slots;  ///< Whether each has its own columns of x, and its weight in one sum.
  int slots;        ///< 0 for a linear layer.
  Input x;
  Mail residual;
  char* out;           ///< The results, in their order.
  char* out_residual;  ///< If that is a term of its own.

  const char* weights;
  const uint16_t* bias;
  int64_t expert_pitch;
  int bias_stride;
  int k_blocks, tile_bytes, stage_tiles;
  Divisor warp_tiles;
  int part_size;  ///< In slots if it has any, or else in K blocks.
  int results, first_block;
  Gate gate;
  bool has_row_scales;  ///< They follow the tiles.
};

/// Rope, the cache write, attention and its combine.
struct AttentionPhase {
  Kind kind = Kind::attention;
  bool interleaved;
  int dim, half;                ///< The latter of the values that are rotated.
  const char* qkv[3];           ///< In the mail.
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

/// A router's 16-bit weight, and the choice of experts.
struct RoutePhase {
  Kind kind = Kind::route;
  int rows;
  Input x;
  View<const char> weight;
  const uint16_t* bias;
  float* logits;     ///< In the mail.
  Router router;     ///< Its logits and results are to be in shared memory.
  int shared_logit;  ///< Its row, if there is one.
  Divisor group_size;
  int slots, routed;

  /// Weights of the next sublayer, for L2. Memory would idle until the choice, and they need not compete after it.
  struct Ahead {
    const char* data;
    int bytes;
  } ahead[2];
};

/// The experts that the last router chose, in each block's shared memory. One that is absent has id -1.
struct Choices {
  int32_t ids[kMostSlots];
  float weights[kMostSlots];
};

struct Schedule {
  static constexpr int kTapeBytes = 32 * kKiB - 128;

  PipelineLayout stages, sums;  ///< From the producer to the consumers, and from those to the finisher.
  // In shared memory, after the stages.
  int x_offset, sums_offset, squares_offset, choices_offset, router_offset;
  int shared_memory;

  /// Phases, each of which begins with its kind.
  alignas(8) char tape[kTapeBytes];
};

}  // namespace wootz::persistent
