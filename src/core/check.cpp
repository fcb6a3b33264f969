#include "core/check.h"

#include <algorithm>
#include <span>

#include "core/overlap.h"

namespace wootz {
namespace {

using Extents = std::span<const int64_t>;

std::ostream& operator<<(std::ostream& out, Extents shape) {
  out << '[';
  for (size_t d = 0; d < shape.size(); ++d) out << (d ? ", " : "") << (shape[d] == kAny ? "*" : concat(shape[d]));
  return out << ']';
}

std::ostream& operator<<(std::ostream& out, Device device) {
  return device.is_cuda() ? out << "cuda:" << device.index : out << "cpu";
}

std::ostream& operator<<(std::ostream& out, DTypes dtypes) {
  for (uint32_t rest = dtypes.bits; rest; rest &= rest - 1) {
    out << (rest == dtypes.bits ? "" : " or ") << name_of(static_cast<DType>(std::countr_zero(rest)));
  }
  return out;
}

}  // namespace

void Check::tensor(const char* name, const Tensor& tensor, DTypes dtypes, Shape shape, bool any_strides) const {
  auto expect = [&](bool holds, const char* verb, const auto& got, const auto& expected) {
    if (holds) return;
    std::ostringstream message;
    message << name << ' ' << verb << ' ' << got << ", expected " << expected;
    that(false, message.str());
  };
  that(static_cast<bool>(tensor), name, " is missing");
  const int64_t bytes = size_of(tensor.dtype);
  expect(tensor.device == device_, "is on", tensor.device, device_);
  const bool known = tensor.dtype != DType::other;
  expect(dtypes.contains(tensor.dtype), known ? "has dtype" : "has",
         known ? name_of(tensor.dtype) : "an unsupported dtype", dtypes);

  const Extents got(tensor.shape, clamp<int64_t>(tensor.dims, 0, Tensor::kMaxDims));
  auto fits = [](int64_t extent, int64_t wanted) { return extent >= 0 && (wanted == kAny || extent == wanted); };
  expect(std::ranges::equal(got, shape, fits), "has shape", got, Extents(shape.begin(), shape.size()));
  if (tensor.elements() == 0) return;

  const size_t last = got.size() - 1;
  expect(any_strides || got[last] == 1 || tensor.strides[last] == 1, "has last stride", tensor.strides[last], 1);
  expect(tensor.data && reinterpret_cast<uintptr_t>(tensor.data) % bytes == 0, "has address", tensor.data,
         "that of an element");
  note(name, tensor);
}

void Check::rising(const char* name, const Tensor& starts, int64_t most) const {
  const auto* values = static_cast<const int32_t*>(starts.data);
  for (int64_t i = 0, least = 0; i < starts.shape[0]; least = values[i++])
    that(least <= values[i] && values[i] <= most, name, " has ", values[i], " at ", i, ", expected ", least, " to ",
         most);
}

void Check::note(const char* name, const Tensor& tensor) const {
  if (!tensor || tensor.elements() == 0) return;
  seen_.reserve(8);
  seen_.emplace_back(name, tensor);
}

void Check::refuse_unseen(std::initializer_list<std::pair<std::string_view, Tensor>> given, const char* when) const {
  for (const auto& [name, tensor] : given) {
    const bool seen = std::ranges::count(seen_, name, &decltype(seen_)::value_type::first);
    that(!tensor || tensor.elements() == 0 || seen, name, " is given, expected none ", when);
  }
}

void Check::writes(std::string_view name, Names may_be) const {
  for (const auto& [own_name, out] : seen_) {
    if (own_name != name) continue;
    that(!overlaps_itself(out), name, " has elements that share memory, expected a place for each");
    for (const auto& [other_name, other] : seen_) {
      if (other_name == name || !overlap(out, other)) continue;
      const bool in_place = std::ranges::find(may_be, other_name) != may_be.end();
      that(in_place && same_rows(out, other), name, " is in the memory of ", other_name, ", expected ",
           in_place ? "the same rows or " : "", "other memory");
    }
  }
}

}  // namespace wootz
