// The kernel table: each op lists its kernels, best first, and the first that fits the device and the arguments runs.
#pragma once

#include <string_view>
#include <vector>

#include "wootz/build.h"

// A launcher from a file with this prefix, or null if the build left such files out.
#if WOOTZ_WITH_CUDA
#define WOOTZ_IF_CUDA(launcher) launcher
#else
#define WOOTZ_IF_CUDA(launcher) nullptr
#endif
#if WOOTZ_WITH_SM90
#define WOOTZ_IF_SM90(launcher) launcher
#else
#define WOOTZ_IF_SM90(launcher) nullptr
#endif
#if WOOTZ_WITH_SM90A
#define WOOTZ_IF_SM90A(launcher) launcher
#else
#define WOOTZ_IF_SM90A(launcher) nullptr
#endif

namespace wootz {

/// For a row whose order of summation depends on the batch.
inline constexpr bool kVaries = true;

template <class Args>
struct Kernel {
  const char* name;  ///< Unique in the library.
  Features needs;
  void (*launch)(Context&, const Args&);
  bool (*accepts)(const Args&) = nullptr;  ///< By default, all valid arguments.
  const char* takes = "any";               ///< `accepts`, in words.
  bool varies = false;
};

/// The kernel of any op with this name. Throws if the build has none.
KernelInfo kernel_named(std::string_view name);

namespace detail {
void enlist(const KernelInfo& kernel, Features needs);
[[noreturn]] void refuse_forced(const KernelInfo& kernel, Features missing, bool varies);
[[noreturn]] void refuse_device(const char* op, const DeviceInfo& device);
}  // namespace detail

/// Define each at namespace scope, which lists its rows in `usable_kernels`.
template <class Args>
class Table {
 public:
  Table(const char* op, std::initializer_list<Kernel<Args>> rows) : op_(op) {
    for (const auto& row : rows) {
      if (!row.launch) continue;
      rows_.push_back(row);
      detail::enlist(KernelInfo{op, row.name, row.takes}, row.needs);
    }
  }

  /// A pure function, so that tests can check it for cards that are absent.
  const Kernel<Args>& choose(const Args& args, const DeviceInfo& device, const char* forced = nullptr) const {
    const Kernel<Args>* best = nullptr;
    for (const auto& row : rows_) {
      const Features missing = row.needs & ~device.features;
      const bool varies = row.varies && device.batch_invariant;
      const bool fits = !missing && !varies && (!row.accepts || row.accepts(args));
      if (forced && std::string_view(forced) == row.name) {
        if (!fits) detail::refuse_forced(KernelInfo{op_, row.name, row.takes}, missing, varies);
        return row;
      }
      if (fits && !best) best = &row;
    }
    if (!best) detail::refuse_device(op_, device);
    return *best;
  }

  void run(Context& context, const Args& args) const {
    choose(args, context.info(), context.settings().kernel).launch(context, args);
  }

 private:
  const char* op_;
  std::vector<Kernel<Args>> rows_;
};

}  // namespace wootz
