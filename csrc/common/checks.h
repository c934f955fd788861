// Argument checks that give the same error messages in every operator family.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace hipgrad {

// A tensor, and the name by which error messages refer to it.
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

// The checks of one operator. Each error message starts with the operator's name.
class Checks {
 public:
  explicit constexpr Checks(std::string_view op) : op_(op) {}

  template <class... Parts>
  std::string message(const Parts&... parts) const {
    return c10::str("hipgrad.", op_, ": ", parts...);
  }

  template <class... Parts>
  void that(bool condition, const Parts&... parts) const {
    TORCH_CHECK(condition, message(parts...));
  }

  // Checks a dimension index, which may count from the end. Raises IndexError.
  void in_range(std::string_view name, int64_t dim, int64_t rank) const;
  // Returns the index of `value` among the choices, or raises ValueError.
  size_t one_of(std::string_view name, std::string_view value,
                std::initializer_list<std::string_view> choices) const;
  double real(std::string_view name, const at::Scalar& number) const;
  // Returns a real number that is within the range of the type that `dtype` is computed in.
  double factor(std::string_view name, const at::Scalar& number, at::ScalarType dtype) const;
  // Checks that the tensor has the strided layout, and that its storage holds all its elements.
  // Every tensor gets this check first. Raises TypeError for None.
  void strided(Argument argument) const;
  void float_type(std::string_view name, at::ScalarType dtype) const;
  // Checks that the tensor is strided, and is float16, bfloat16, float32 or float64.
  void floating(Argument argument) const;
  void same_device(Argument argument, Argument reference) const;
  void has_dtype(Argument argument, at::ScalarType dtype) const;
  void has_shape(Argument argument, c10::SymIntArrayRef shape) const;
  // Checks that the tensor is strided, is on the reference's device, and has this shape and dtype.
  void matches(Argument argument, Argument reference, c10::SymIntArrayRef shape,
               at::ScalarType dtype) const;
  // The CPU entries call this before they compute. It raises for a tensor on any other device, and
  // returns false in a dry run.
  [[nodiscard]] bool runs_on_cpu(const at::Tensor& tensor) const;

 private:
  std::string_view op_;
};

}  // namespace hipgrad
