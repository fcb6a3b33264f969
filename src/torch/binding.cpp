#include "torch/binding.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

namespace wootz::binding {
namespace {

using torch::stable::detail::StableLibrary;

/// By the raw code, because `scalar_type()` throws a message of its own on the dtypes that are newer than torch 2.10.
DType dtype_of(const TorchTensor& tensor) {
  static const std::pair<int32_t, DType> kCodes[] = {{aoti_torch_dtype_bfloat16(), DType::bfloat16},
                                                     {aoti_torch_dtype_float16(), DType::float16},
                                                     {aoti_torch_dtype_float32(), DType::float32},
                                                     {aoti_torch_dtype_uint8(), DType::uint8},
                                                     {aoti_torch_dtype_int32(), DType::int32},
                                                     {aoti_torch_dtype_int64(), DType::int64},
                                                     {aoti_torch_dtype_float8_e4m3fn(), DType::float8_e4m3}};
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  for (const auto& [known, dtype] : kCodes) {
    if (known == code) return dtype;
  }
  return DType::other;
}

Device device_of(const TorchTensor& tensor) {
  if (tensor.is_cuda()) return Device::cuda(tensor.get_device_index());
  if (!tensor.is_cpu()) throw Error(Error::Kind::argument, "a tensor is on neither the CPU nor a CUDA device");
  return Device::cpu();
}

}  // namespace

Tensor view(const TorchTensor& tensor) {
  deferral::keep(tensor);
  Tensor result{tensor.data_ptr(), dtype_of(tensor), device_of(tensor), tensor.dim()};
  const int64_t dims = std::min<int64_t>(result.dims, Tensor::kMaxDims);  // The op refuses any more, by name.
  std::copy_n(tensor.sizes().data(), dims, result.shape);
  std::copy_n(tensor.strides().data(), dims, result.strides);
  return result;
}

WeightSpec spec_of(const Integers& fields) {
  if (fields.size() != sizeof(WeightSpec) / sizeof(int64_t)) {
    throw Error(Error::Kind::argument,
                "a weight's spec has " + std::to_string(fields.size()) + " fields, expected those of wootz.WeightSpec");
  }
  return {static_cast<WeightFormat>(fields[0]),
          fields[1],
          fields[2],
          fields[3],
          static_cast<Precision>(fields[4]),
          fields[5],
          fields[6],
          fields[7],
          fields[8]};
}

Quantizer quantizer_of(const Integers& recipe, const MaybeTensor& scales, const MaybeTensor& scale) {
  auto field = [&](size_t i) { return i < recipe.size() ? recipe[i] : 0; };
  return {static_cast<Quantization>(field(0)), view(scales), view(scale), field(1), field(2), field(3), field(4)};
}

Context& context_of(const TorchTensor& tensor) { return context_on(device_of(tensor)); }

MaybeTensor workspace(const TorchTensor& beside, int64_t bytes) {
  if (bytes == 0) return std::nullopt;
  return torch::stable::new_empty(beside, {bytes}, torch::headeronly::ScalarType::Byte);
}

void call_marking_errors(Boxed function, StableIValue* stack, uint64_t arguments, uint64_t results) {
  std::string message;
  try {
    return function(stack, arguments, results);
  } catch (const Error& error) {
    message = std::string(error.kind() == Error::Kind::argument ? "bad argument: " : "") + error.what();
  } catch (const std::bad_alloc&) {
    message = "the host is out of memory";
  } catch (const std::exception& error) {
    message = error.what();
  }
  aoti_torch_check(false, "wootz", "wootz", 0, message.c_str());
}

Op::Op(const char* schema, Boxed function) {
  auto open = [](StableLibrary::Kind kind, const char* key) {
    return StableLibrary(kind, "wootz", key, __FILE__, __LINE__);
  };
  static StableLibrary definitions = open(StableLibrary::Kind::FRAGMENT, "");
  static StableLibrary cpu = open(StableLibrary::Kind::IMPL, "CPU"), cuda = open(StableLibrary::Kind::IMPL, "CUDA");
  static StableLibrary tensorless = open(StableLibrary::Kind::IMPL, "CompositeExplicitAutograd");

  const std::string_view text = schema;
  const std::string name(text.substr(0, text.find('(')));
  definitions.def(schema);
  if (text.find("Tensor") == std::string_view::npos) {
    tensorless.impl(name.c_str(), function);
  } else {
    cpu.impl(name.c_str(), function);
    cuda.impl(name.c_str(), function);
  }
}

}  // namespace wootz::binding
