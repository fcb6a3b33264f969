// What the files of the binding share. They see nothing of torch but its stable ABI.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "wootz/wootz.h"

namespace wootz::binding {

using TorchTensor = torch::stable::Tensor;
using MaybeTensor = std::optional<TorchTensor>;

using Integers = std::vector<int64_t>;

Tensor view(const TorchTensor& tensor);

inline Tensor view(const MaybeTensor& tensor) { return tensor ? view(*tensor) : Tensor{}; }

/// `recipe` is empty, or the integers of a `Quantizer` in their order.
Quantizer quantizer_of(const Integers& recipe, const MaybeTensor& scales, const MaybeTensor& scale);

/// From its integers, in their order.
WeightSpec spec_of(const Integers& fields);

/// This thread's context for the device, on torch's current stream and with the current settings.
Context& context_on(Device device);

Context& context_of(const TorchTensor& tensor);

/// Makes every thread's contexts anew when they are next used.
void renew_contexts();

Record record_of(Device device);

/// For `Settings`, while Python watches the calls.
decltype(Settings::observe) observer();

/// Memory from torch's allocator, which is safe to free as soon as the op has been launched. Absent if `bytes` is 0.
MaybeTensor workspace(const TorchTensor& beside, int64_t bytes);

using Boxed = void (*)(StableIValue* stack, uint64_t arguments, uint64_t results);

/// Marks argument errors in their text, because the type that Python sees depends on the version of torch.
template <Boxed kFunction>
void marking_errors(StableIValue* stack, uint64_t arguments, uint64_t results) {
  try {
    kFunction(stack, arguments, results);
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::argument) throw std::runtime_error(std::string("bad argument: ") + error.what());
    throw;
  }
}

/// Defines an op of `torch.ops.wootz` as the library loads.
struct Op {
  Op(const char* schema, Boxed function);
};

#define WOOTZ_BOX(function) marking_errors<TORCH_BOX(&(function))>

}  // namespace wootz::binding
