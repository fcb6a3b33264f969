// The kernel table: each op lists its kernels, best first, and the first that fits the device and the arguments runs.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>
#include <vector>

#include "wootz/build.h"
#include "wootz/record.h"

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

/// What keeps a row that fits from being chosen, as a set of bits.
enum Caveat : unsigned {
  kVaries = 1,    ///< Its order of summation depends on the batch.
  kUnproven = 2,  ///< As in `KernelInfo`.
};

/// What a kernel can do besides its op's plain form, as a set of bits that the op defines.
using Abilities = unsigned;

template <class Args>
struct Kernel {
  const char* name;  ///< Unique in the library.
  Features needs;
  void (*launch)(Context&, const Args&);
  bool (*accepts)(const Args&) = nullptr;  ///< By default, all valid arguments.
  std::string takes = "any";               ///< `accepts`, in words.
  unsigned caveats = 0;
  Abilities can = 0;
  /// For an ability that depends on how the kernel would be configured.
  bool (*confirms)(const Context&, const Args&, Abilities) = nullptr;
  /// The values of `Settings::variant` that are worth timing, starting with the kernel's own choice.
  std::vector<int64_t> (*variants)(const Args&, const DeviceInfo&) = nullptr;
};

/// An argument that only kernels with its ability can take.
template <class Args>
struct Option {
  Abilities ability;
  const char* name;
  bool (*is_given)(const Args&);
};

/// The kernel of any op with this name. Throws if the build has none.
KernelInfo kernel_named(std::string_view name);

/// A `Call::problem`.
std::string name_problem(std::string_view op, std::initializer_list<int64_t> traits);

/// Token counts that share a problem. All up to 16 do, so that tuning leaves them one order of summation.
inline int64_t tokens_of_problem(int64_t tokens) { return (tokens + 15) / 16 * 16; }

/// What the record says is fastest, or null.
template <class Args>
const Choice* tuned_choice(std::string (*problem)(const Args&), const Args& args, const DeviceInfo& device) {
  if (!problem || !device.record || device.record->choices.empty() || device.batch_invariant) return nullptr;
  const auto found = device.record->choices.find(problem(args));
  return found == device.record->choices.end() ? nullptr : &found->second;
}

namespace detail {
void enlist(const KernelInfo& kernel, Features needs);
bool is_trusted(const KernelInfo& kernel, const DeviceInfo& device);
[[noreturn]] void refuse_forced(const KernelInfo& kernel, Features missing, bool varies);
[[noreturn]] void refuse_failed(const KernelInfo& kernel);
[[noreturn]] void refuse_device(const char* op, const DeviceInfo& device);
}  // namespace detail

/// Define each at namespace scope, which lists its rows in `usable_kernels`.
template <class Args>
class Table {
 public:
  using Row = Kernel<Args>;

  /// An op that has a `problem` can be tuned.
  Table(const char* op, std::initializer_list<Row> rows, std::string (*problem)(const Args&) = nullptr,
        std::span<const Option<Args>> options = {})
      : op_(op), problem_(problem), options_(options) {
    for (Row row : rows) {
      for (const auto& option : options)
        row.takes += row.can & option.ability ? "" : std::string("; no ") + option.name;
      if (row.launch) rows_.push_back(row);
    }
    for (const Row& row : rows_) detail::enlist(describe(row), row.needs);
  }

  /// A pure function, so that tests can check it for cards that are absent.
  const Row& choose(const Args& args, const DeviceInfo& device, const char* forced = nullptr) const {
    if (const Row* row = forced ? find(forced) : nullptr) {
      if (fits(*row, args, device)) return *row;
      detail::refuse_forced(describe(*row), row->needs & ~device.features, varies(*row, device));
    }
    const Choice* tuned = tuned_choice(problem_, args, device);
    if (const Row* row = tuned ? find(tuned->kernel) : nullptr) {
      if (fits(*row, args, device) && detail::is_trusted(describe(*row), device)) return *row;
    }
    const Row* failed = nullptr;
    for (const Row& row : rows_) {
      if (!fits(row, args, device)) continue;
      if (detail::is_trusted(describe(row), device)) return row;
      failed = &row;
      if (device.batch_invariant) break;  // The next row need not have the bits of those that take other batches.
    }
    if (failed) detail::refuse_failed(describe(*failed));
    detail::refuse_device(op_, device);
  }

  /// Whether the kernel that would run has this ability.
  bool can(const Context& context, const Args& args, Abilities ability) const {
    const Row& row = choose(args, context.info(), context.settings().kernel);
    return (row.can & ability) && (!row.confirms || row.confirms(context, args, ability));
  }

  std::vector<Choice> candidates(const Args& args, const DeviceInfo& device) const {
    std::vector<Choice> choices;
    for (const Row& row : rows_) {
      if (!fits(row, args, device) || !detail::is_trusted(describe(row), device)) continue;
      for (const int64_t variant : row.variants ? row.variants(args, device) : std::vector<int64_t>{0})
        choices.push_back({row.name, variant});
    }
    return choices;
  }

  void run(Context& context, const Args& args) const {
    const Settings& settings = context.settings();
    const Row& row = choose(args, context.info(), settings.kernel);
    if (settings.observe) {
      const std::string problem = problem_ ? problem_(args) : "";
      settings.observe(Call{op_, row.name, problem, candidates(args, context.info())});
    }
    row.launch(context, args);
  }

 private:
  static bool varies(const Row& row, const DeviceInfo& device) {
    return (row.caveats & kVaries) && device.batch_invariant;
  }

  bool fits(const Row& row, const Args& args, const DeviceInfo& device) const {
    auto lacks = [&](const Option<Args>& option) { return !(row.can & option.ability) && option.is_given(args); };
    return !(row.needs & ~device.features) && !varies(row, device) && std::ranges::none_of(options_, lacks) &&
           (!row.accepts || row.accepts(args));
  }

  const Row* find(std::string_view name) const {
    for (const Row& row : rows_) {
      if (row.name == name) return &row;
    }
    return nullptr;
  }

  KernelInfo describe(const Row& row) const {
    return {op_, row.name, row.takes.c_str(), (row.caveats & kUnproven) != 0};
  }

  const char* op_;
  std::string (*problem_)(const Args&);
  std::span<const Option<Args>> options_;
  std::vector<Row> rows_;
};

}  // namespace wootz
