#include "common/direct_call.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <optional>

namespace hipgrad {
namespace {

namespace py = pybind11;
using c10::IValue;
using c10::TypeKind;

std::optional<int64_t> to_integer(PyObject* object) {
  if (!PyLong_CheckExact(object)) return std::nullopt;
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0 ? std::optional(value) : std::nullopt;
}

std::optional<IValue> to_integers(PyObject* object, bool single_allowed) {
  c10::List<int64_t> list;
  if (const auto single = to_integer(object); single && single_allowed) {
    list.push_back(*single);
    return list;
  }
  if (!PyTuple_CheckExact(object) && !PyList_CheckExact(object)) return std::nullopt;
  for (const py::handle item : py::handle(object)) {
    const auto value = to_integer(item.ptr());
    if (!value) return std::nullopt;
    list.push_back(*value);
  }
  return list;
}

std::optional<IValue> to_value(PyObject* object, const c10::Argument& argument) {
  const c10::Type* type = argument.real_type().get();
  if (type->kind() == TypeKind::OptionalType) {
    if (object == Py_None) return IValue();
    type = type->expectRef<c10::OptionalType>().getElementType().get();
  }
  const TypeKind kind = type->kind();
  if (kind == TypeKind::TensorType && THPVariable_CheckExact(object))
    return THPVariable_Unpack(object);
  if (kind == TypeKind::ListType) return to_integers(object, argument.N() == 1);
  if (kind == TypeKind::BoolType && PyBool_Check(object)) return object == Py_True;
  if (kind == TypeKind::StringType && PyUnicode_CheckExact(object))
    return py::cast<std::string>(object);
  if (kind == TypeKind::ScalarTypeType && THPDtype_Check(object)) {
    return reinterpret_cast<THPDtype*>(object)->scalar_type;
  }
  const bool real = kind == TypeKind::FloatType || kind == TypeKind::NumberType;
  if (real && PyFloat_CheckExact(object)) return PyFloat_AS_DOUBLE(object);
  const auto integer = to_integer(object);
  if (integer && real) return static_cast<double>(*integer);
  if (integer && (kind == TypeKind::IntType || kind == TypeKind::SymIntType)) return *integer;
  return std::nullopt;
}

bool fill(torch::jit::Stack& stack, const py::args& given, const c10::FunctionSchema& schema) {
  stack.clear();
  stack.reserve(given.size());
  if (given.size() != schema.arguments().size()) return false;
  for (const c10::Argument& argument : schema.arguments()) {
    auto value = to_value(PyTuple_GET_ITEM(given.ptr(), stack.size()), argument);
    if (!value) return false;
    stack.push_back(std::move(*value));
  }
  return true;
}

}  // namespace

std::vector<std::string> keyword_names(const std::string& name) {
  std::vector<std::string> names;
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
  for (const c10::Argument& argument : op.schema().arguments()) {
    if (argument.kwarg_only()) names.push_back(argument.name());
  }
  return names;
}

py::cpp_function direct_call(const std::string& name) {
  std::vector<c10::OperatorHandle> overloads;
  for (const char* overload : {"", "Scalar", "Scalar_Tensor"}) {
    if (const auto op = c10::Dispatcher::singleton().findSchema({name, overload}))
      overloads.push_back(*op);
  }
  return py::cpp_function([overloads](const py::args& given) -> py::object {
    HANDLE_TH_ERRORS
    if (at::impl::torch_function_mode_enabled()) return py::none();
    torch::jit::Stack stack;
    for (const c10::OperatorHandle& op : overloads) {
      if (!fill(stack, given, op.schema())) continue;
      {
        const py::gil_scoped_release unlocked;
        op.callBoxed(stack);
      }
      const auto wrap = [&](size_t index) {
        return py::reinterpret_steal<py::object>(
            THPVariable_Wrap(std::move(stack[index]).toTensor()));
      };
      if (stack.size() == 2) return py::make_tuple(wrap(0), wrap(1));
      return wrap(0);
    }
    return py::none();
    END_HANDLE_TH_ERRORS_PYBIND
  });
}

}  // namespace hipgrad
