#include "core/parallel.h"
#include "ops/lora/kernels.h"

namespace wootz {
namespace {

template <class T>
float dot(const T* a, const T* b, int64_t count) {
  constexpr int kLanes = 16;
  float acc[kLanes] = {}, sum = 0;
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) acc[lane] += float(a[at + lane]) * float(b[at + lane]);
  }
  for (; at < count; ++at) sum += float(a[at]) * float(b[at]);
  for (const float split : acc) sum += split;
  return sum;
}

template <class T>
void adapt(T* y, const T* x, const LoraSlice& slice, int64_t adapter) {
  const View<const T, 3> a(slice.a), b(slice.b);
  T shrunk[kMaxLoraRank];
  for (int64_t i = 0; i < rank_of(slice); ++i) shrunk[i] = T(dot(a.row(adapter, i), x, slice.a.shape[2]));
  for (int64_t i = 0; i < width_of(slice); ++i) y[i] = T(float(y[i]) + dot(b.row(adapter, i), shrunk, rank_of(slice)));
}

}  // namespace

void cpu_lora(Context& context, const LoraArgs& args) {
  const int64_t work = (args.x.elements() + args.y.elements()) * rank_of(args.slices[0]);
  with_float_type(args.x.dtype, [&]<class T>() {
    parallel_for(context, args.x.shape[0], work, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        const int64_t adapter = Indices(args.ids)[token];
        if (adapter < 0 || adapter >= args.slices[0].a.shape[0]) continue;
        T* y = View<T>(args.y).row(token);
        for (const LoraSlice& slice : slices_of(args)) {
          if (rank_of(slice)) adapt(y, View<const T>(args.x).row(token), slice, adapter);
          y += width_of(slice);
        }
      }
    });
  });
}

}  // namespace wootz
