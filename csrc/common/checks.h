// Argument checks that read alike in every family.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace hipgrad {

// A tensor with the name that errors give it.
struct Argument {
  std::string_view name;
  const at::Tensor& tensor;  // NOLINT(*-ref-data-members): It lives for one call.
};

inline bool is_float(at::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat ||
         dtype == at::kDouble;
}

// The type that arithmetic on `dtype` is done in.
inline at::ScalarType real_type(at::ScalarType dtype) {
  return dtype == at::kDouble ? at::kDouble : at::kFloat;
}

// The checks of one operator. Each error starts with its name.
class Checks {
 public:
  explicit constexpr Checks(std::string_view op) : op_(op) {}

  template <class... Parts>
  void that(bool condition, const Parts&... message) const {
    TORCH_CHECK(condition, "hipgrad.", op_, ": ", message...);
  }

  // A dimension, which may count from the end. Raises IndexError.
  void in_range(std::string_view name, int64_t dim, int64_t rank) const;
  // Returns the value's place among the choices, or raises ValueError.
  size_t one_of(std::string_view name, std::string_view value,
                std::initializer_list<std::string_view> choices) const;
  double real(std::string_view name, const at::Scalar& number) const;
  // The first check of every tensor: it is dense, and its storage holds all its elements. Raises
  // TypeError for None.
  void strided(Argument argument) const;
  void float_type(std::string_view name, at::ScalarType dtype) const;
  // Strided, and of one of the four float types.
  void floating(Argument argument) const;
  void same_device(Argument argument, Argument reference) const;
  void has_dtype(Argument argument, at::ScalarType dtype) const;
  void has_shape(Argument argument, c10::SymIntArrayRef shape) const;
  // Strided, on the reference's device, and of this shape and dtype.
  void matches(Argument argument, Argument reference, c10::SymIntArrayRef shape,
               at::ScalarType dtype) const;
  // For the CPU entries. It refuses any other device, and returns false in a dry run.
  [[nodiscard]] bool runs_on_cpu(const at::Tensor& tensor) const;

 private:
  std::string_view op_;
};

}  // namespace hipgrad
